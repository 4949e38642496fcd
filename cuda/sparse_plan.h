// cuTENSOR's plan for a block-sparse contraction.

#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "device.h"
#include "planned.h"
#include "sparse_contraction.h"

namespace jax_cutensor {

class SparsePlan : public Planned {
 public:
  SparsePlan(const ActiveDevice& device, const SparseContraction& contraction);

  // The bytes that the blocks of each operand, and of the result, take up.
  std::array<uint64_t, 3> tensor_bytes() const;

  // Unlike other work, this waits for the stream, so no CUDA graph can hold it.
  void Run(const ActiveDevice& device, const Memory& memory,
           cudaStream_t stream) const override;

 private:
  std::array<std::vector<uint64_t>, 3> byte_offsets_;
  mutable std::mutex running_;  // cuTENSOR does not promise that threads may share it.
};

std::shared_ptr<const SparsePlan> CachedPlan(const ActiveDevice& device,
                                             const SparseContraction& contraction);

}  // namespace jax_cutensor
