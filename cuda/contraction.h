// The values that describe a contraction, and so key its plans.

#pragma once

#include <cutensor.h>

#include <compare>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace jax_cutensor {

cudaDataType_t TypeNamed(std::string_view name);  // As NumPy names it.

// A dense row-major tensor.
struct Tensor {
  // `dtype` is NumPy's name. A complex array may be given one mode more than it has
  // axes: it is then read as a real one, that last mode running over (real, imag).
  Tensor(std::string_view dtype, std::vector<int64_t> shape,
         std::vector<int32_t> labels, bool conjugated);

  auto operator<=>(const Tensor&) const = default;

  cudaDataType_t type;
  std::vector<int64_t> extents;
  std::vector<int32_t> modes;
  bool conjugate;
};

struct Contraction {
  // Throws unless the tensors agree on their modes, so that no plan can reach outside
  // a buffer.
  void Validate() const;

  auto operator<=>(const Contraction&) const = default;

  Tensor lhs, rhs, out;
  std::string compute;  // The end of a compute descriptor's name, such as "TF32".
};

// Which of cuTENSOR's plans for a contraction is wanted.
struct Preference {
  auto operator<=>(const Preference&) const = default;

  cutensorAlgo_t algorithm = CUTENSOR_ALGO_DEFAULT;
  int32_t kernel_rank = 0;
  uint64_t workspace_limit = 0;
};

cutensorAlgo_t AlgorithmNamed(std::string_view name);

}  // namespace jax_cutensor
