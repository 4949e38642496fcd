// Reads a custom call's attributes. docs/architecture.md lists them.

#pragma once

#include <cstdint>
#include <memory>

#include "device.h"
#include "host.h"
#include "work.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cutensor {

// Exported programs hold the attributes, so every earlier format must stay readable.
// A call says the oldest format that can describe it.
inline constexpr int64_t kPlainFormat = 1, kAddingFormat = 2, kSignedFormat = 3,
                         kTableFormat = 4;

struct Call {
  xla::ffi::AnyBuffer lhs, rhs, out, workspace;
  xla::ffi::RemainingArgs further_operands;  // The addend, a table, or none.
  xla::ffi::Dictionary attributes;
};

// The buffers of one run. It throws if the addend does not suit the result.
Memory MemoryOf(const Call& call);

// Each throws if the attributes disagree with the buffers.
std::shared_ptr<const Work> PlanFor(const ActiveDevice& device, const Call& call);
std::shared_ptr<const Work> SparsePlanFor(const ActiveDevice& device, const Call& call);
std::shared_ptr<const Work> LaunchFor(const ActiveDevice& device, const Call& call);
std::shared_ptr<const Work> EmulatedProductFor(const ActiveDevice& device,
                                               const Call& call);
std::shared_ptr<const Work> NativeProductFor(const ActiveDevice& device,
                                             const Call& call);
std::shared_ptr<const Work> TableLaunchFor(const ActiveDevice& device,
                                           const Call& call);
std::shared_ptr<const Work> SolverLaunchFor(const ActiveDevice& device,
                                            const Call& call);
std::shared_ptr<const Work> OperandLaunchFor(const ActiveDevice& device,
                                             const Call& call);

// Checks a block-sparse call whose buffers are the CPU's, and runs it.
void RunOnHost(const Call& call, const Helpers& helpers);

}  // namespace jax_cutensor
