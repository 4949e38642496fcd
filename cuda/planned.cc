#include "planned.h"

#include <stdexcept>
#include <string>

namespace jax_cutensor {
namespace {

// A complex number begins with its real part, so it also serves as a real scalar.
const void* One(cudaDataType_t scalar_type) {
  static constexpr std::complex<float> kSingle = 1;
  static constexpr std::complex<double> kDouble = 1;
  if (scalar_type == CUDA_R_32F || scalar_type == CUDA_C_32F) return &kSingle;
  if (scalar_type == CUDA_R_64F || scalar_type == CUDA_C_64F) return &kDouble;
  throw std::runtime_error("cuTENSOR asks for scalars of an unknown type, " +
                           std::to_string(scalar_type));
}

}  // namespace

void Destroy::operator()(cutensorTensorDescriptor_t tensor) const {
  WarnOnFailure([&] { GetCutensor().DestroyTensor(tensor); });
}

void Destroy::operator()(cutensorBlockSparseTensorDescriptor_t tensor) const {
  WarnOnFailure([&] { GetCutensor().DestroySparseTensor(tensor); });
}

void Destroy::operator()(cutensorOperationDescriptor_t operation) const {
  WarnOnFailure([&] { GetCutensor().DestroyOperation(operation); });
}

void Destroy::operator()(cutensorPlanPreference_t preference) const {
  WarnOnFailure([&] { GetCutensor().DestroyPreference(preference); });
}

void Destroy::operator()(cutensorPlan_t plan) const {
  WarnOnFailure([&] { GetCutensor().DestroyPlan(plan); });
}

void Planned::Make(cutensorHandle_t handle, cutensorOperationDescriptor_t operation,
                   cutensorPlanPreference_t preference, uint64_t workspace_limit,
                   cudaDataType_t scalar_type) {
  one_ = One(scalar_type);
  cutensorPlan_t plan;
  GetCutensor().CreatePlan(handle, &plan, operation, preference, workspace_limit);
  plan_.reset(plan);
  GetCutensor().GetPlanAttribute(handle, plan, CUTENSOR_PLAN_REQUIRED_WORKSPACE,
                                 &required_workspace_, sizeof(required_workspace_));
}

}  // namespace jax_cutensor
