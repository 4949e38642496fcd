// The custom call's stages. docs/architecture.md lists its attributes.

#pragma once

#include <cstdint>

#include "xla/ffi/api/c_api.h"

namespace jax_cutensor {

// Exported programs hold the attributes, so every earlier format must stay readable.
inline constexpr int64_t kFormatVersion = 1;

XLA_FFI_Error* Instantiate(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* Initialize(XLA_FFI_CallFrame* frame);
XLA_FFI_Error* Execute(XLA_FFI_CallFrame* frame);

// The type of the state that `Instantiate` makes, to be registered before the stages.
XLA_FFI_TypeId* StateTypeId();
XLA_FFI_TypeInfo* StateTypeInfo();

}  // namespace jax_cutensor
