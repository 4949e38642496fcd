// A cuTENSOR plan, and ownership of the descriptors that it is made from.

#pragma once

#include <cstdint>
#include <memory>
#include <type_traits>

#include "contraction.h"
#include "device.h"
#include "libraries.h"
#include "work.h"

namespace jax_cutensor {

inline constexpr uint32_t kWorkspaceAlignment = 256;  // What cuTENSOR demands.

struct Destroy {
  void operator()(cutensorTensorDescriptor_t tensor) const;
  void operator()(cutensorOperationDescriptor_t operation) const;
  void operator()(cutensorPlanPreference_t preference) const;
  void operator()(cutensorPlan_t plan) const;
};

template <typename Pointer>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroy>;

// The workspace that a plan can count on in a buffer of this size, wherever it starts.
uint64_t UsableWorkspace(uint64_t buffer_bytes);

// The workspace limit that cuTENSOR suggests for its default algorithm.
uint64_t SuggestedWorkspace(const ActiveDevice& device, const Contraction& contraction);

class Plan : public Work {
 public:
  Plan(const ActiveDevice& device, const Contraction& contraction,
       const Preference& preference);

  // The size of buffer that `Run` needs, with room to align it.
  uint64_t workspace_bytes() const;

  void Run(const ActiveDevice& device, const Memory& memory,
           cudaStream_t stream) const override;

 private:
  Owned<cutensorPlan_t> plan_;
  cudaDataType_t scalar_type_;
  uint64_t required_workspace_;
};

std::shared_ptr<const Plan> CachedPlan(const ActiveDevice& device,
                                       const Contraction& contraction,
                                       const Preference& preference);

}  // namespace jax_cutensor
