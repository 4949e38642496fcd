// A GPU: its context, its attributes and its one handle for each library.

#pragma once

#include "libraries.h"

namespace jax_cutensor {

// Makes a GPU current on this thread until the end of the scope.
class ActiveDevice {
 public:
  explicit ActiveDevice(int ordinal);
  ~ActiveDevice();
  ActiveDevice(const ActiveDevice&) = delete;
  ActiveDevice& operator=(const ActiveDevice&) = delete;

  int ordinal() const { return ordinal_; }

  int Attribute(CUdevice_attribute attribute) const;

  // Created at first use and never destroyed, so they outlive every plan.
  cutensorHandle_t handle() const;
  void* cublas_handle() const;

 private:
  int ordinal_;
};

}  // namespace jax_cutensor
