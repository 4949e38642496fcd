// The stages of the four custom calls.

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

// The type of the state that `instantiate` makes, to be registered before the stages.
XLA_FFI_TypeId* StateTypeId();
XLA_FFI_TypeInfo* StateTypeInfo();

}  // namespace jax_cutensor
