// A cuTENSOR plan, and ownership of the descriptors that it is made from.

#pragma once

#include <cstdint>
#include <memory>
#include <type_traits>

#include "contraction.h"
#include "device.h"
#include "libraries.h"

namespace jax_cutensor {

inline constexpr uint32_t kTensorAlignment = 16;      // All that XLA promises.
inline constexpr uint32_t kWorkspaceAlignment = 256;  // What cuTENSOR demands.

struct Destroy {
  void operator()(cutensorTensorDescriptor_t tensor) const;
  void operator()(cutensorOperationDescriptor_t operation) const;
  void operator()(cutensorPlanPreference_t preference) const;
  void operator()(cutensorPlan_t plan) const;
};

template <typename Pointer>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroy>;

// Device memory for one run of a plan.
struct Memory {
  const void* lhs;
  const void* rhs;
  void* out;
  void* workspace;  // Need not be aligned.
  uint64_t workspace_bytes;
};

// The workspace that a plan can count on in a buffer of this size, wherever it starts.
uint64_t UsableWorkspace(uint64_t buffer_bytes);

// The workspace limit that cuTENSOR suggests for its default algorithm.
uint64_t SuggestedWorkspace(const ActiveDevice& device, const Contraction& contraction);

// Immutable, so any number of threads and streams may run it at once.
class Plan {
 public:
  Plan(const ActiveDevice& device, const Contraction& contraction,
       const Preference& preference);

  // The size of buffer that `Run` needs, with room to align it.
  uint64_t workspace_bytes() const;

  // Enqueues the contraction. Neither allocates device memory nor synchronises.
  void Run(const ActiveDevice& device, const Memory& memory, cudaStream_t stream) const;

 private:
  Owned<cutensorPlan_t> plan_;
  cudaDataType_t scalar_type_;
  uint64_t required_workspace_;
};

}  // namespace jax_cutensor
