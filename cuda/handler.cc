#include "handler.h"

#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>

#include "call.h"
#include "device.h"
#include "work.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cutensor {
namespace {

namespace ffi = xla::ffi;

using Reader = std::shared_ptr<const Work>(const ActiveDevice&, const Call&);

// A custom call's share of its work. It lives as long as the executable, and so as
// long as any CUDA graph that was captured from it.
class CallState {
 public:
  static inline ffi::TypeId id = {};

  const Work& WorkOn(const ActiveDevice& device, const Call& call, Reader* read) {
    std::lock_guard lock(mutex_);
    auto& work = work_[device.ordinal()];
    if (!work) work = read(device, call);
    return *work;
  }

 private:
  std::mutex mutex_;
  std::map<int, std::shared_ptr<const Work>> work_;
};

ffi::ErrorCode CodeOf(const std::exception& error) {
  if (dynamic_cast<const std::invalid_argument*>(&error)) {
    return ffi::ErrorCode::kInvalidArgument;
  }
  return dynamic_cast<const OutOfMemory*>(&error) ? ffi::ErrorCode::kResourceExhausted
                                                  : ffi::ErrorCode::kInternal;
}

ffi::Error Report(const std::exception& error, const ffi::Dictionary& attributes) {
  auto name = attributes.get<std::string_view>("name");
  return ffi::Error(
      CodeOf(error),
      "jax_cutensor: " + std::string(name.has_value() ? *name : "a contraction") +
          ": " + error.what());
}

// Initialize plans, or loads, before XLA captures a graph. Execute does that if it has
// to, because not every runtime initialises.
template <Reader* read, ffi::ExecutionStage stage>
ffi::Error RunStage(cudaStream_t stream, int32_t ordinal, CallState* state,
                    ffi::AnyBuffer lhs, ffi::AnyBuffer rhs,
                    ffi::RemainingArgs further_operands,
                    ffi::Result<ffi::AnyBuffer> out,
                    ffi::Result<ffi::AnyBuffer> workspace, ffi::Dictionary attributes) {
  try {
    ActiveDevice device(ordinal);
    Call call{lhs, rhs, *out, *workspace, further_operands, attributes};
    const Work& work = state->WorkOn(device, call, read);
    if constexpr (stage == ffi::ExecutionStage::kExecute) {
      work.Run(device, MemoryOf(call), stream);
    }
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return Report(error, attributes);
  }
}

ffi::Error RunHostStage(ffi::ThreadPool pool, ffi::AnyBuffer lhs, ffi::AnyBuffer rhs,
                        ffi::RemainingArgs further_operands,
                        ffi::Result<ffi::AnyBuffer> out,
                        ffi::Result<ffi::AnyBuffer> workspace,
                        ffi::Dictionary attributes) {
  try {
    RunOnHost({lhs, rhs, *out, *workspace, further_operands, attributes},
              {static_cast<size_t>(pool.num_threads()),
               [&](std::function<void()> task) { pool.Schedule(std::move(task)); }});
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return Report(error, attributes);
  }
}

template <Reader* read, ffi::ExecutionStage stage, ffi::Traits... traits>
XLA_FFI_Error* Dispatch(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind<stage>()
                             .template Ctx<ffi::PlatformStream<cudaStream_t>>()
                             .template Ctx<ffi::DeviceOrdinal>()
                             .template Ctx<ffi::State<CallState>>()
                             .template Arg<ffi::AnyBuffer>()
                             .template Arg<ffi::AnyBuffer>()
                             .RemainingArgs()
                             .template Ret<ffi::AnyBuffer>()
                             .template Ret<ffi::AnyBuffer>()
                             .Attrs()
                             .To(RunStage<read, stage>, {traits...})
                             .release();
  return handler->Call(frame);
}

ffi::ErrorOr<std::unique_ptr<CallState>> MakeState() {
  return std::make_unique<CallState>();
}

XLA_FFI_Error* Instantiate(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::BindInstantiate().To(MakeState).release();
  return handler->Call(frame);
}

template <Reader* read, ffi::Traits... traits>
constexpr Stages kStages = {Instantiate,
                            Dispatch<read, ffi::ExecutionStage::kInitialize, traits...>,
                            Dispatch<read, ffi::ExecutionStage::kExecute, traits...>};

constexpr auto kFitForGraphs = ffi::Traits::kCmdBufferCompatible;

}  // namespace

Stages CutensorStages() { return kStages<PlanFor, kFitForGraphs>; }
Stages KernelStages() { return kStages<LaunchFor, kFitForGraphs>; }
Stages SparseStages() { return kStages<SparsePlanFor>; }
Stages EmulatedStages() { return kStages<EmulatedProductFor, kFitForGraphs>; }
Stages TableStages() { return kStages<TableLaunchFor, kFitForGraphs>; }
Stages OperandStages() { return kStages<OperandLaunchFor, kFitForGraphs>; }
Stages SolverStages() { return kStages<SolverLaunchFor, kFitForGraphs>; }
Stages ProductStages() { return kStages<NativeProductFor, kFitForGraphs>; }

XLA_FFI_Error* ExecuteOnHost(XLA_FFI_CallFrame* frame) {
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .Arg<ffi::AnyBuffer>()
                             .Arg<ffi::AnyBuffer>()
                             .RemainingArgs()
                             .Ret<ffi::AnyBuffer>()
                             .Ret<ffi::AnyBuffer>()
                             .Attrs()
                             .To(RunHostStage)
                             .release();
  return handler->Call(frame);
}

XLA_FFI_TypeId* StateTypeId() { return &CallState::id; }

XLA_FFI_TypeInfo* StateTypeInfo() {
  static XLA_FFI_TypeInfo info = ffi::MakeTypeInfo<CallState>();
  return &info;
}

}  // namespace jax_cutensor
