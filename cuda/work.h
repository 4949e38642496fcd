// What a custom call runs: a library's plan, or a launch of our own kernels.

#pragma once

#include <complex>
#include <cstdint>
#include <stdexcept>

#include "device.h"

namespace jax_cutensor {

inline constexpr uint32_t kTensorAlignment = 16;  // All that XLA promises.

inline void RequireAligned(const void* data) {
  if (reinterpret_cast<uintptr_t>(data) % kTensorAlignment != 0) {
    throw std::invalid_argument("a buffer is not aligned to 16 bytes");
  }
}

// The result is alpha * product + beta * addend. By default there is no addend.
struct Addend {
  const void* data = nullptr;  // It may be the result's own memory.
  std::complex<double> alpha = 1;
  double beta = 0;
};

// Device memory for one run.
struct Memory {
  const void* lhs;
  const void* rhs;
  void* out;
  void* workspace;
  uint64_t workspace_bytes;
  Addend addend = {};
  const void* table = nullptr;  // Only where a table of blocks is an operand.
};

// The workspace that a plan can count on in a buffer of this size, wherever it starts.
uint64_t UsableWorkspace(uint64_t buffer_bytes);

// The inverse: the size of buffer for a plan that requires this workspace.
uint64_t WithRoomToAlign(uint64_t required);

// Throws if the buffers are misaligned, or the workspace is too small.
void* AlignedWorkspace(const Memory& memory, uint64_t required);

// Immutable, so any number of threads and streams may run it at once.
class Work {
 public:
  virtual ~Work() = default;

  // Enqueues it. Allocates no device memory.
  virtual void Run(const ActiveDevice& device, const Memory& memory,
                   cudaStream_t stream) const = 0;
};

}  // namespace jax_cutensor
