// Times and fills for Python, on a stream of its own. The handlers use none of it.

#pragma once

#include <cstdint>
#include <string_view>

#include "device.h"
#include "work.h"

namespace jax_cutensor {

// Fills device memory with repeats of `pattern`, and waits until that is done.
void Fill(const ActiveDevice& device, CUdeviceptr data, uint64_t bytes,
          std::string_view pattern);

// Copies within device memory, and waits until that is done.
void Copy(const ActiveDevice& device, CUdeviceptr to, CUdeviceptr from, uint64_t bytes);

// The mean time of `runs` runs, between two device events. Several are timed in a CUDA
// graph, as XLA runs them, so that the host's time to launch them does not count.
double Milliseconds(const ActiveDevice& device, const Work& work, const Memory& memory,
                    int runs);

}  // namespace jax_cutensor
