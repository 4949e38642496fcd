// The plans that were used most recently, for all devices and threads.

#pragma once

#include <cstddef>
#include <memory>

#include "contraction.h"
#include "device.h"
#include "plan.h"

namespace jax_cutensor {

inline constexpr size_t kPlanCacheCapacity = 1024;

// Finds or makes a plan. Eviction drops only the cache's share of it.
std::shared_ptr<const Plan> CachedPlan(const ActiveDevice& device,
                                       const Contraction& contraction,
                                       const Preference& preference);

}  // namespace jax_cutensor
