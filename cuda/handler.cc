#include "handler.h"

#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>

#include "contraction.h"
#include "device.h"
#include "plan.h"
#include "plan_cache.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cutensor {
namespace {

namespace ffi = xla::ffi;

std::string_view DtypeName(ffi::DataType type) {
  switch (type) {
    case ffi::F16:
      return "float16";
    case ffi::BF16:
      return "bfloat16";
    case ffi::F32:
      return "float32";
    case ffi::F64:
      return "float64";
    case ffi::C64:
      return "complex64";
    case ffi::C128:
      return "complex128";
    default:
      throw std::invalid_argument("a buffer is not of a floating-point type");
  }
}

// The arguments of one custom call.
struct Call {
  template <typename T>
  T Attribute(const std::string& name) const {
    auto value = attributes.get<T>(name);
    if (value.has_value()) return *value;
    throw std::invalid_argument("attribute " + name + ": " + value.error().message());
  }

  Tensor Describe(const std::string& role, ffi::AnyBuffer buffer,
                  bool conjugate) const {
    auto shape = buffer.dimensions();
    auto modes = Attribute<ffi::Span<const int32_t>>(role + "_modes");
    return Tensor(DtypeName(buffer.element_type()), {shape.begin(), shape.end()},
                  {modes.begin(), modes.end()}, conjugate);
  }

  ffi::AnyBuffer lhs, rhs, out, workspace;
  ffi::Dictionary attributes;
};

std::shared_ptr<const Plan> PlanFor(const ActiveDevice& device, const Call& call) {
  if (auto version = call.Attribute<int64_t>("version"); version != kFormatVersion) {
    throw std::invalid_argument("this program has format " + std::to_string(version) +
                                ", which needs a later release of jax_cutensor");
  }
  Contraction contraction{
      call.Describe("lhs", call.lhs, call.Attribute<bool>("conjugate_lhs")),
      call.Describe("rhs", call.rhs, call.Attribute<bool>("conjugate_rhs")),
      call.Describe("out", call.out, false),
      std::string(call.Attribute<std::string_view>("compute"))};
  Preference hint{AlgorithmNamed(call.Attribute<std::string_view>("algorithm")),
                  static_cast<int32_t>(call.Attribute<int64_t>("kernel_rank")),
                  static_cast<uint64_t>(call.Attribute<int64_t>("workspace_limit"))};

  // The hint may come from another GPU or another version of cuTENSOR.
  uint64_t available = call.workspace.size_bytes();
  try {
    auto plan = CachedPlan(device, contraction, hint);
    if (plan->workspace_bytes() <= available) return plan;
  } catch (const Refused&) {
  }
  return CachedPlan(device, contraction,
                    {.workspace_limit = UsableWorkspace(available)});
}

// A custom call's share of its plans. It lives as long as the executable, and so as
// long as any CUDA graph that was captured from it.
class CallState {
 public:
  static inline ffi::TypeId id = {};

  const Plan& PlanOn(const ActiveDevice& device, const Call& call) {
    std::lock_guard lock(mutex_);
    auto& plan = plans_[device.ordinal()];
    if (!plan) plan = PlanFor(device, call);
    return *plan;
  }

 private:
  std::mutex mutex_;
  std::map<int, std::shared_ptr<const Plan>> plans_;
};

// Initialize plans before XLA captures a graph. Execute plans if it has to, because
// not every runtime initialises.
template <ffi::ExecutionStage stage>
ffi::Error RunStage(cudaStream_t stream, int32_t ordinal, CallState* state,
                    ffi::AnyBuffer lhs, ffi::AnyBuffer rhs,
                    ffi::Result<ffi::AnyBuffer> out,
                    ffi::Result<ffi::AnyBuffer> workspace, ffi::Dictionary attributes) {
  try {
    ActiveDevice device(ordinal);
    const Plan& plan = state->PlanOn(device, {lhs, rhs, *out, *workspace, attributes});
    if constexpr (stage == ffi::ExecutionStage::kExecute) {
      plan.Run(device,
               {lhs.untyped_data(), rhs.untyped_data(), out->untyped_data(),
                workspace->untyped_data(), workspace->size_bytes()},
               stream);
    }
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    auto name = attributes.get<std::string_view>("name");
    bool is_invalid = dynamic_cast<const std::invalid_argument*>(&error);
    return ffi::Error(
        is_invalid ? ffi::ErrorCode::kInvalidArgument : ffi::ErrorCode::kInternal,
        "jax_cutensor: " + std::string(name.has_value() ? *name : "a contraction") +
            ": " + error.what());
  }
}

template <ffi::ExecutionStage stage>
XLA_FFI_Error* Dispatch(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind<stage>()
                             .template Ctx<ffi::PlatformStream<cudaStream_t>>()
                             .template Ctx<ffi::DeviceOrdinal>()
                             .template Ctx<ffi::State<CallState>>()
                             .template Arg<ffi::AnyBuffer>()
                             .template Arg<ffi::AnyBuffer>()
                             .template Ret<ffi::AnyBuffer>()
                             .template Ret<ffi::AnyBuffer>()
                             .Attrs()
                             .To(RunStage<stage>, {ffi::Traits::kCmdBufferCompatible})
                             .release();
  return handler->Call(frame);
}

ffi::ErrorOr<std::unique_ptr<CallState>> MakeState() {
  return std::make_unique<CallState>();
}

}  // namespace

XLA_FFI_Error* Instantiate(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::BindInstantiate().To(MakeState).release();
  return handler->Call(frame);
}

XLA_FFI_Error* Initialize(XLA_FFI_CallFrame* frame) {
  return Dispatch<ffi::ExecutionStage::kInitialize>(frame);
}

XLA_FFI_Error* Execute(XLA_FFI_CallFrame* frame) {
  return Dispatch<ffi::ExecutionStage::kExecute>(frame);
}

XLA_FFI_TypeId* StateTypeId() { return &CallState::id; }

XLA_FFI_TypeInfo* StateTypeInfo() {
  static XLA_FFI_TypeInfo info = ffi::MakeTypeInfo<CallState>();
  return &info;
}

}  // namespace jax_cutensor
