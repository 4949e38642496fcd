// cuTENSOR's plan for a dense contraction.

#pragma once

#include <cstdint>
#include <memory>

#include "contraction.h"
#include "device.h"
#include "planned.h"

namespace jax_cutensor {

// The workspace limit that cuTENSOR suggests for its default algorithm.
uint64_t SuggestedWorkspace(const ActiveDevice& device, const Contraction& contraction);

class Plan : public Planned {
 public:
  Plan(const ActiveDevice& device, const Contraction& contraction,
       const Preference& preference);

  void Run(const ActiveDevice& device, const Memory& memory,
           cudaStream_t stream) const override;
};

std::shared_ptr<const Plan> CachedPlan(const ActiveDevice& device,
                                       const Contraction& contraction,
                                       const Preference& preference);

}  // namespace jax_cutensor
