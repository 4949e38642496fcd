// The stages of the custom calls.

#pragma once

#include "xla/ffi/api/c_api.h"

namespace jax_cutensor {

struct Stages {
  XLA_FFI_Handler *instantiate, *initialize, *execute;
};

Stages CutensorStages();
Stages KernelStages();
Stages SparseStages();
Stages EmulatedStages();
Stages TableStages();
Stages OperandStages();
Stages SolverStages();
Stages ProductStages();

// The one call that runs on the CPU. It keeps no state, and so has only this stage.
XLA_FFI_Error* ExecuteOnHost(XLA_FFI_CallFrame* frame);

// The type of the state that `instantiate` makes, to be registered before the stages.
XLA_FFI_TypeId* StateTypeId();
XLA_FFI_TypeInfo* StateTypeInfo();

}  // namespace jax_cutensor
