#include "contraction.h"

#include <limits>
#include <map>
#include <stdexcept>
#include <utility>

#include "require.h"

namespace jax_cutensor {

cudaDataType_t TypeNamed(std::string_view name) {
  if (name == "float16") return CUDA_R_16F;
  if (name == "bfloat16") return CUDA_R_16BF;
  if (name == "float32") return CUDA_R_32F;
  if (name == "float64") return CUDA_R_64F;
  if (name == "complex64") return CUDA_C_32F;
  if (name == "complex128") return CUDA_C_64F;
  throw std::invalid_argument("unknown dtype " + std::string(name));
}

Tensor::Tensor(std::string_view dtype, std::vector<int64_t> shape,
               std::vector<int32_t> labels, bool conjugated)
    : type(TypeNamed(dtype)),
      extents(std::move(shape)),
      modes(std::move(labels)),
      conjugate(conjugated) {
  auto is_complex = [this] { return type == CUDA_C_32F || type == CUDA_C_64F; };
  if (is_complex() && modes.size() == extents.size() + 1) {
    type = type == CUDA_C_32F ? CUDA_R_32F : CUDA_R_64F;
    extents.push_back(2);
  }
  if (modes.size() != extents.size()) {
    throw std::invalid_argument("a buffer of rank " + std::to_string(extents.size()) +
                                " was given " + std::to_string(modes.size()) +
                                " modes");
  }
  if (conjugate && !is_complex()) {
    throw std::invalid_argument("a tensor that is read as real cannot be conjugated");
  }
}

void Contraction::Validate() const {
  std::map<int32_t, int64_t> extents;
  for (const Tensor* tensor : {&lhs, &rhs, &out}) {
    RequireDistinct(tensor->modes);
    for (size_t axis = 0; axis < tensor->modes.size(); ++axis) {
      int64_t extent = tensor->extents[axis];
      auto [known, is_new] = extents.emplace(tensor->modes[axis], extent);
      std::string mode = "mode " + std::to_string(known->first);
      if (known->second != extent) {
        throw std::invalid_argument(mode + " has extents " +
                                    std::to_string(known->second) + " and " +
                                    std::to_string(extent));
      }
      // An exported program's symbolic extents are first known here.
      if (extent < 1 || extent > std::numeric_limits<int32_t>::max()) {
        throw std::invalid_argument(mode + " has extent " + std::to_string(extent) +
                                    ", but cuTENSOR takes 1 to 2^31 - 1");
      }
      if (is_new && tensor == &out) {
        throw std::invalid_argument(mode + " is in the result but in no operand");
      }
    }
  }
}

cutensorAlgo_t AlgorithmNamed(std::string_view name) {
  if (name == "default") return CUTENSOR_ALGO_DEFAULT;
  if (name == "patient") return CUTENSOR_ALGO_DEFAULT_PATIENT;
  if (name == "gett") return CUTENSOR_ALGO_GETT;
  if (name == "tgett") return CUTENSOR_ALGO_TGETT;
  if (name == "ttgt") return CUTENSOR_ALGO_TTGT;
  throw std::invalid_argument("unknown algorithm " + std::string(name));
}

}  // namespace jax_cutensor
