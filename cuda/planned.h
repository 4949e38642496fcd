// What dense and block-sparse plans share, and ownership of cuTENSOR's descriptors.

#pragma once

#include <complex>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

#include "libraries.h"
#include "work.h"

namespace jax_cutensor {

struct Destroy {
  void operator()(cutensorTensorDescriptor_t tensor) const;
  void operator()(cutensorBlockSparseTensorDescriptor_t tensor) const;
  void operator()(cutensorOperationDescriptor_t operation) const;
  void operator()(cutensorPlanPreference_t preference) const;
  void operator()(cutensorPlan_t plan) const;
};

template <typename Pointer>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, Destroy>;

// cuTENSOR lists the innermost mode first.
template <typename T>
std::vector<T> Reversed(const std::vector<T>& values) {
  return {values.rbegin(), values.rend()};
}

// Work that cuTENSOR has planned.
class Planned : public Work {
 public:
  // The size of buffer that `Run` needs, with room to align it.
  uint64_t workspace_bytes() const { return WithRoomToAlign(required_workspace_); }

 protected:
  void Make(cutensorHandle_t handle, cutensorOperationDescriptor_t operation,
            cutensorPlanPreference_t preference, uint64_t workspace_limit,
            cudaDataType_t scalar_type);

  static constexpr std::complex<double> kZero = 0;  // Zero bytes: zero in every type.
  const void* one_;
  Owned<cutensorPlan_t> plan_;
  uint64_t required_workspace_;
};

}  // namespace jax_cutensor
