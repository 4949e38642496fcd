// The values that describe a block-sparse contraction, and so key its plans.

#pragma once

#include <cutensor.h>

#include <compare>
#include <cstdint>
#include <vector>

namespace jax_cutensor {

// Row-major blocks that lie end to end in one buffer.
struct SparseTensor {
  // The element at which each block starts, and then the one at which the last ends.
  // Throws unless the fields agree with each other.
  std::vector<int64_t> Offsets() const;

  auto operator<=>(const SparseTensor&) const = default;

  std::vector<int32_t> modes;
  std::vector<int32_t> section_counts;  // For each axis.
  std::vector<int64_t> extents;         // Of each section, axis after axis.
  std::vector<int32_t> coordinates;     // A section for each axis, block after block.
};

struct SparseContraction {
  // Throws unless the tensors agree on the sections of their modes.
  void Validate() const;

  auto operator<=>(const SparseContraction&) const = default;

  SparseTensor lhs, rhs, out;
  cudaDataType_t type;
  bool reproducible;
};

}  // namespace jax_cutensor
