#include "plan.h"

#include <complex>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "cache.h"

namespace jax_cutensor {
namespace {

// cuTENSOR lists the innermost mode first.
template <typename T>
std::vector<T> Reversed(const std::vector<T>& values) {
  return {values.rbegin(), values.rend()};
}

Owned<cutensorTensorDescriptor_t> Describe(cutensorHandle_t handle,
                                           const Tensor& tensor) {
  cutensorTensorDescriptor_t descriptor;
  GetCutensor().CreateTensor(handle, &descriptor,
                             static_cast<uint32_t>(tensor.extents.size()),
                             Reversed(tensor.extents).data(), /*stride=*/nullptr,
                             tensor.type, kTensorAlignment);
  return Owned<cutensorTensorDescriptor_t>(descriptor);
}

Owned<cutensorOperationDescriptor_t> Describe(cutensorHandle_t handle,
                                              const Contraction& contraction) {
  contraction.Validate();
  const auto& [lhs, rhs, out, compute] = contraction;
  const auto& computes = GetCutensor().compute_descriptors;
  if (!computes.contains(compute)) {
    throw std::invalid_argument("unknown compute type " + compute);
  }
  auto unary = [](const Tensor& tensor) {
    return tensor.conjugate ? CUTENSOR_OP_CONJ : CUTENSOR_OP_IDENTITY;
  };
  auto a = Describe(handle, lhs), b = Describe(handle, rhs), c = Describe(handle, out);
  auto out_modes = Reversed(out.modes);
  cutensorOperationDescriptor_t operation;
  GetCutensor().CreateContraction(handle, &operation,                               //
                                  a.get(), Reversed(lhs.modes).data(), unary(lhs),  //
                                  b.get(), Reversed(rhs.modes).data(), unary(rhs),  //
                                  c.get(), out_modes.data(), CUTENSOR_OP_IDENTITY,  //
                                  c.get(), out_modes.data(), computes.at(compute));
  return Owned<cutensorOperationDescriptor_t>(operation);
}

Owned<cutensorPlanPreference_t> Describe(cutensorHandle_t handle,
                                         const Preference& preference) {
  cutensorPlanPreference_t descriptor;
  GetCutensor().CreatePreference(handle, &descriptor, preference.algorithm,
                                 CUTENSOR_JIT_MODE_NONE);
  Owned<cutensorPlanPreference_t> owned(descriptor);
  auto set = [&](cutensorPlanPreferenceAttribute_t attribute, auto value) {
    GetCutensor().SetPreferenceAttribute(handle, descriptor, attribute, &value,
                                         sizeof(value));
  };
  // Without the handle's own cache, a plan cannot depend on those made before it.
  set(CUTENSOR_PLAN_PREFERENCE_CACHE_MODE, CUTENSOR_CACHE_MODE_NONE);
  if (preference.kernel_rank != 0) {
    set(CUTENSOR_PLAN_PREFERENCE_KERNEL_RANK, preference.kernel_rank);
  }
  return owned;
}

// A complex number begins with its real part, so it also serves as a real scalar.
const void* One(cudaDataType_t scalar_type) {
  static constexpr std::complex<float> kSingle = 1;
  static constexpr std::complex<double> kDouble = 1;
  if (scalar_type == CUDA_R_32F || scalar_type == CUDA_C_32F) return &kSingle;
  if (scalar_type == CUDA_R_64F || scalar_type == CUDA_C_64F) return &kDouble;
  throw std::runtime_error("cuTENSOR asks for scalars of an unknown type, " +
                           std::to_string(scalar_type));
}

constexpr std::complex<double> kZero = 0;  // Zero bytes, so zero in every type.

}  // namespace

void Destroy::operator()(cutensorTensorDescriptor_t tensor) const {
  WarnOnFailure([&] { GetCutensor().DestroyTensor(tensor); });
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

uint64_t UsableWorkspace(uint64_t buffer_bytes) {
  return buffer_bytes > kWorkspaceAlignment ? buffer_bytes - kWorkspaceAlignment : 0;
}

uint64_t SuggestedWorkspace(const ActiveDevice& device,
                            const Contraction& contraction) {
  cutensorHandle_t handle = device.handle();
  uint64_t bytes;
  GetCutensor().EstimateWorkspace(handle, Describe(handle, contraction).get(),
                                  Describe(handle, Preference()).get(),
                                  CUTENSOR_WORKSPACE_DEFAULT, &bytes);
  return bytes;
}

Plan::Plan(const ActiveDevice& device, const Contraction& contraction,
           const Preference& preference) {
  const Cutensor& cutensor = GetCutensor();
  cutensorHandle_t handle = device.handle();
  auto operation = Describe(handle, contraction);
  cutensor.GetOperationAttribute(handle, operation.get(),
                                 CUTENSOR_OPERATION_DESCRIPTOR_SCALAR_TYPE,
                                 &scalar_type_, sizeof(scalar_type_));
  cutensorPlan_t plan;
  cutensor.CreatePlan(handle, &plan, operation.get(),
                      Describe(handle, preference).get(), preference.workspace_limit);
  plan_.reset(plan);
  cutensor.GetPlanAttribute(handle, plan, CUTENSOR_PLAN_REQUIRED_WORKSPACE,
                            &required_workspace_, sizeof(required_workspace_));
}

uint64_t Plan::workspace_bytes() const {
  return required_workspace_ ? required_workspace_ + kWorkspaceAlignment : 0;
}

void Plan::Run(const ActiveDevice& device, const Memory& memory,
               cudaStream_t stream) const {
  RequireAligned(memory.lhs), RequireAligned(memory.rhs), RequireAligned(memory.out);
  void* workspace = nullptr;
  if (required_workspace_ > 0) {
    workspace = memory.workspace;
    size_t space = memory.workspace_bytes;
    if (!std::align(kWorkspaceAlignment, required_workspace_, workspace, space)) {
      throw std::invalid_argument("the workspace is smaller than the plan requires");
    }
  }
  GetCutensor().Contract(device.handle(), plan_.get(), One(scalar_type_), memory.lhs,
                         memory.rhs, &kZero, memory.out, memory.out, workspace,
                         required_workspace_, stream);
}

std::shared_ptr<const Plan> CachedPlan(const ActiveDevice& device,
                                       const Contraction& contraction,
                                       const Preference& preference) {
  static auto* cache = new Cache<std::tuple<int, Contraction, Preference>, Plan>;
  return cache->Get({device.ordinal(), contraction, preference}, device, contraction,
                    preference);
}

}  // namespace jax_cutensor
