// One cuTENSOR handle for each GPU.

#pragma once

#include "libraries.h"

namespace jax_cutensor {

// Makes a GPU current on this thread, as cuTENSOR needs, until the end of the scope.
class ActiveDevice {
 public:
  explicit ActiveDevice(int ordinal);
  ~ActiveDevice();
  ActiveDevice(const ActiveDevice&) = delete;
  ActiveDevice& operator=(const ActiveDevice&) = delete;

  int ordinal() const { return ordinal_; }

  // Created at first use and never destroyed, so it outlives every plan.
  cutensorHandle_t handle() const;

 private:
  int ordinal_;
};

}  // namespace jax_cutensor
