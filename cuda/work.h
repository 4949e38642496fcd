// What a custom call runs: a cuTENSOR plan, or a launch of our own kernels.

#pragma once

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

// Device memory for one run.
struct Memory {
  const void* lhs;
  const void* rhs;
  void* out;
  void* workspace;
  uint64_t workspace_bytes;
};

// Immutable, so any number of threads and streams may run it at once.
class Work {
 public:
  virtual ~Work() = default;

  // Enqueues it. Allocates no device memory.
  virtual void Run(const ActiveDevice& device, const Memory& memory,
                   cudaStream_t stream) const = 0;
};

}  // namespace jax_cutensor
