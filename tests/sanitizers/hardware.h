// Takes the place of cuda/kernels/hardware.cuh. The sanitizers cannot follow fibres, so
// each thread runs to its end before the next starts.
//
// Barriers therefore do nothing. That spoils the sums of a kernel whose threads share
// memory, but not its addresses, which depend only on its table.

#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

#define pow __builtin_pow
#define sqrt __builtin_sqrt
#define frexp __builtin_frexp
#define ldexp __builtin_ldexp

struct Index {
  uint32_t x;
};

inline thread_local Index threadIdx, blockIdx, blockDim, gridDim;
inline thread_local char* shared_memory;

struct Half {};
struct Bfloat {};

inline void __syncthreads() {}
inline void __syncwarp() {}
inline void __threadfence() {}
inline uint32_t atomicAdd(uint32_t* x, uint32_t y) { return (*x += y) - y; }
inline void atomicMax(uint32_t* x, uint32_t y) { *x = *x < y ? y : *x; }
inline uint32_t __umulhi(uint32_t x, uint32_t y) { return uint64_t{x} * y >> 32; }

template <typename T, typename Other>
T min(T x, Other y) {
  return x < T(y) ? x : T(y);
}

// Blocks run one after another, so a count that has not been reached never will be.
inline void AwaitCount(const uint32_t& counter, uint32_t least) {
  if (counter < least) abort();
}

// The solver's teams have one lane, which has no other to exchange with.
template <int kWords>
void ExchangeWithLane(uint32_t (&)[kWords], int) {
  abort();
}

inline char* DynamicSharedMemory() { return shared_memory; }

template <int kBytes>
void StartCopy(char* to, const char* from) {
  memcpy(to, from, kBytes);
}

inline void CloseCopyGroup() {}

template <int kPending>
void AwaitCopyGroups() {}
