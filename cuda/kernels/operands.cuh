// What a kernel is told of a table that is an operand. Nothing in it can be trusted.

#pragma once

#include "hardware.cuh"

// The shim makes sure that the table and the workspace have 64 bytes at least.
struct Operands {
  const char* table;
  uint64_t table_bytes, a_bytes, b_bytes, out_bytes, workspace_bytes;
};

// Shares the items from `first` to `end` among all the threads of the grid.
template <typename Job>
inline void OverGrid(uint64_t first, uint64_t end, Job job) {
  uint64_t threads = uint64_t{gridDim.x} * blockDim.x;
  first += uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  for (uint64_t item = first; item < end; item += threads) job(item);
}

// Sets a buffer's numbers, from the `first` on.
template <typename Number>
inline void FillOverGrid(char* buffer, uint64_t bytes, uint64_t first, Number value) {
  if (first >= bytes / sizeof(Number)) return;
  OverGrid(first, bytes / sizeof(Number),
           [&](uint64_t i) { reinterpret_cast<Number*>(buffer)[i] = value; });
}

// These bits are a NaN as a float, and twice over as a double.
constexpr uint32_t kNanBits = ~0u;
