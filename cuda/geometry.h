// Checks a kernel's geometry against its buffers. The kernels check no bounds.

#pragma once

#include <cstdint>
#include <string_view>

#include "launch.h"

namespace jax_cutensor {

// In bytes, but for the last. `a` is the operand that a kernel takes first.
struct BufferSizes {
  uint64_t a, b, out, workspace, out_elements;
};

// Throws unless `bytes` is a geometry for this grid, whose tiles lie in the buffers.
void ValidateGeometry(std::string_view bytes, const Launch::Grid& grid,
                      const BufferSizes& sizes);

}  // namespace jax_cutensor
