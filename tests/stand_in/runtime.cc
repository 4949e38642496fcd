// Lets XLA's CPU runtime call the shim's GPU stages, which ask it for a stream.

#include <atomic>

#include "xla/ffi/api/c_api.h"

namespace {

XLA_FFI_Handler *initialize[8], *execute[8];  // In the order of the functions below.
std::atomic<bool> should_initialize;
std::atomic<int> device_offset;
thread_local const XLA_FFI_Api* real_api;

XLA_FFI_Error* ShiftedOrdinal(XLA_FFI_DeviceOrdinal_Get_Args* args) {
  XLA_FFI_Error* error = real_api->XLA_FFI_DeviceOrdinal_Get(args);
  args->device_ordinal += device_offset;
  return error;
}

XLA_FFI_Error* NullStream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = nullptr;
  return nullptr;
}

XLA_FFI_Error* Run(int target, XLA_FFI_CallFrame* original) {
  XLA_FFI_Api api = *(real_api = original->api);
  api.XLA_FFI_DeviceOrdinal_Get = ShiftedOrdinal;
  api.XLA_FFI_Stream_Get = NullStream;
  XLA_FFI_CallFrame frame = *original;
  frame.api = &api;
  if (should_initialize) {
    frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
    if (XLA_FFI_Error* error = initialize[target](&frame)) return error;
    frame.stage = original->stage;
  }
  return execute[target](&frame);
}

}  // namespace

extern "C" {

void SetStages(int target, XLA_FFI_Handler* initialize_stage,
               XLA_FFI_Handler* execute_stage) {
  initialize[target] = initialize_stage;
  execute[target] = execute_stage;
}

// XLA initialises before each execution on a GPU, and never on a CPU.
void InitializeFirst(int enable) { should_initialize = enable; }

// On a device that is new to the shim, a compiled program finds nothing cached.
void SetDeviceOffset(int offset) { device_offset = offset; }

XLA_FFI_Error* ExecuteCutensor(XLA_FFI_CallFrame* frame) { return Run(0, frame); }
XLA_FFI_Error* ExecuteKernel(XLA_FFI_CallFrame* frame) { return Run(1, frame); }
XLA_FFI_Error* ExecuteSparse(XLA_FFI_CallFrame* frame) { return Run(2, frame); }
XLA_FFI_Error* ExecuteEmulated(XLA_FFI_CallFrame* frame) { return Run(3, frame); }
XLA_FFI_Error* ExecuteTable(XLA_FFI_CallFrame* frame) { return Run(4, frame); }
XLA_FFI_Error* ExecuteSolver(XLA_FFI_CallFrame* frame) { return Run(5, frame); }
XLA_FFI_Error* ExecuteProduct(XLA_FFI_CallFrame* frame) { return Run(6, frame); }
XLA_FFI_Error* ExecuteOperand(XLA_FFI_CallFrame* frame) { return Run(7, frame); }

}  // extern "C"
