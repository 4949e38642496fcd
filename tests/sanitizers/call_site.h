// Plays XLA's part for one custom call of one executable, through the FFI's C
// interface.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "handler.h"
#include "thread_pool.h"
#include "xla/ffi/api/ffi.h"

struct XLA_FFI_Error {
  std::string message;
};

struct XLA_FFI_ExecutionContext {
  int32_t device;
  void** state;
  sanitizers::ThreadPool* pool;
};

namespace sanitizers {

// Each has an allocation of just its size, so that any overrun is seen.
struct Buffer {
  std::vector<int64_t> shape;
  std::vector<double> values;
  XLA_FFI_DataType type = XLA_FFI_DataType_F64;
};

struct Buffers {
  Buffer lhs, rhs, out, workspace;
};

class CallSite {
 public:
  explicit CallSite(jax_cutensor::Stages stages) : stages_(stages) {
    Invoke(stages.instantiate, {.stage = XLA_FFI_ExecutionStage_INSTANTIATE}, 0);
    SetScalar<int64_t>("version", 1);
  }

  explicit CallSite(ThreadPool& pool)
      : stages_{.execute = jax_cutensor::ExecuteOnHost}, pool_(&pool) {}

  ~CallSite() { jax_cutensor::StateTypeInfo()->deleter(state_); }
  CallSite(const CallSite&) = delete;
  CallSite& operator=(const CallSite&) = delete;

  template <typename T>
  void SetScalar(const std::string& name, T value) {
    XLA_FFI_Scalar scalar{kType<T>, Keep(value)};
    attributes_[name] = {XLA_FFI_AttrType_SCALAR, Keep(scalar)};
  }

  template <typename T>
  void SetArray(const std::string& name, const std::vector<T>& values) {
    XLA_FFI_Array array{kType<T>, values.size(), Keep(values)->data()};
    attributes_[name] = {XLA_FFI_AttrType_ARRAY, Keep(array)};
  }

  void SetString(const std::string& name, const std::string& text) {
    auto* unterminated = Keep(std::vector(text.begin(), text.end()));
    XLA_FFI_ByteSpan span{unterminated->data(), text.size()};
    attributes_[name] = {XLA_FFI_AttrType_STRING, Keep(span)};
  }

  // Every later run takes these words as its third operand.
  void SetTable(const std::vector<int32_t>& words) {
    SetScalar<int64_t>("version", 4);
    table_ = {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType_S32,
              Keep(words)->data(),        1,       Keep<int64_t>(std::ssize(words))};
  }

  // Returns the handler's error, which is empty on success. Threads may share a site.
  std::string Run(int device, Buffers& buffers, bool initialize,
                  Buffer* addend = nullptr) {
    auto describe = [](Buffer& buffer) {
      return XLA_FFI_Buffer{XLA_FFI_Buffer_STRUCT_SIZE,
                            nullptr,
                            buffer.type,
                            buffer.values.data(),
                            std::ssize(buffer.shape),
                            buffer.shape.data()};
    };
    auto lhs = describe(buffers.lhs), rhs = describe(buffers.rhs);
    auto out = describe(buffers.out), workspace = describe(buffers.workspace);
    auto third = addend ? describe(*addend) : table_.value_or(XLA_FFI_Buffer{});
    void *args[] = {&lhs, &rhs, &third}, *rets[] = {&out, &workspace};
    XLA_FFI_ArgType arg_types[] = {XLA_FFI_ArgType_BUFFER, XLA_FFI_ArgType_BUFFER,
                                   XLA_FFI_ArgType_BUFFER};
    XLA_FFI_RetType ret_types[] = {XLA_FFI_RetType_BUFFER, XLA_FFI_RetType_BUFFER};

    std::vector<XLA_FFI_ByteSpan> spans;
    std::vector<XLA_FFI_ByteSpan*> names;
    std::vector<XLA_FFI_AttrType> types;
    std::vector<void*> values;
    spans.reserve(attributes_.size());
    for (const auto& [name, attribute] : attributes_) {  // In order, as XLA has them.
      names.push_back(&spans.emplace_back(XLA_FFI_ByteSpan{name.data(), name.size()}));
      types.push_back(attribute.first);
      values.push_back(attribute.second);
    }

    XLA_FFI_CallFrame frame = {
        .stage = XLA_FFI_ExecutionStage_INITIALIZE,
        .args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, addend || table_ ? 3 : 2, arg_types,
                 args},
        .rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, 2, ret_types, rets},
        .attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, std::ssize(names), types.data(),
                  names.data(), values.data()}};
    std::string error = initialize ? Invoke(stages_.initialize, frame, device) : "";
    frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
    return error.empty() ? Invoke(stages_.execute, frame, device) : error;
  }

 private:
  template <typename T>
  static constexpr XLA_FFI_DataType kType =
      xla::ffi::internal::NativeTypeToCApiDataType<T>();

  template <typename T>
  T* Keep(const T& value) {
    return static_cast<T*>(kept_.emplace_back(std::make_shared<T>(value)).get());
  }

  std::string Invoke(XLA_FFI_Handler* handler, XLA_FFI_CallFrame frame, int device) {
    static constexpr XLA_FFI_Error* kSuccess = nullptr;
    if (!handler) return "";
    XLA_FFI_Api api = {
        .struct_size = XLA_FFI_Api_STRUCT_SIZE,
        .XLA_FFI_Error_Create = [](auto* a) { return new XLA_FFI_Error{a->message}; },
        .XLA_FFI_Stream_Get = [](auto* a) { return a->stream = nullptr, kSuccess; },
        .XLA_FFI_State_Set =
            [](auto* a) { return *a->ctx->state = a->state, kSuccess; },
        .XLA_FFI_State_Get =
            [](auto* a) { return a->state = *a->ctx->state, kSuccess; },
        .XLA_FFI_DeviceOrdinal_Get =
            [](auto* a) { return a->device_ordinal = a->ctx->device, kSuccess; }};
    api.XLA_FFI_ThreadPool_Schedule = [](auto* a) {
      return a->ctx->pool->Schedule(a->task, a->data), kSuccess;
    };
    api.XLA_FFI_ThreadPool_NumThreads = [](auto* a) {
      return *a->num_threads = ThreadPool::kThreads, kSuccess;
    };
    XLA_FFI_ExecutionContext context{device, &state_, pool_};
    frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
    frame.api = &api;
    frame.ctx = &context;
    std::unique_ptr<XLA_FFI_Error> error(handler(&frame));
    return error ? error->message : "";
  }

  jax_cutensor::Stages stages_;
  void* state_ = nullptr;
  ThreadPool* pool_ = nullptr;
  std::optional<XLA_FFI_Buffer> table_;
  std::map<std::string, std::pair<XLA_FFI_AttrType, void*>> attributes_;
  std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace sanitizers
