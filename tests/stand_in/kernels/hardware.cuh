// Takes the place of cuda/kernels/hardware.cuh, so that a host compiler can build the
// kernels. A block's threads are fibres, which run in turn from one barrier to the
// next.

#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

namespace emulation {

constexpr int kWarp = 32, kMostThreads = 512, kMostCopies = 1024;

struct Copy {
  char* to;
  const char* from;
  int bytes, group;
};

struct Fibre {
  ucontext_t context;
  enum { kRunnable, kAtBarrier, kDone } state;
  Copy copies[kMostCopies];
  int copy_count, closed_groups, products, exchanges;
  char stack[1 << 16];
};

// One launch runs at a time.
inline Fibre fibres[kMostThreads];
inline Fibre* current;
inline ucontext_t scheduler;
inline char *shared_begin, *shared_end;

inline void Yield() { swapcontext(&current->context, &scheduler); }

}  // namespace emulation

inline struct {
  uint32_t x;
} threadIdx, blockIdx, blockDim, gridDim;

inline void __syncthreads() {
  emulation::current->state = emulation::Fibre::kAtBarrier;
  emulation::Yield();
}

// Blocks run one after another, so a count that has not been reached never will be.
inline void AwaitCount(const uint32_t& counter, uint32_t least) {
  if (counter < least) abort();
}

inline void __threadfence() {}
inline void __syncwarp() { emulation::Yield(); }
inline uint32_t atomicAdd(uint32_t* x, uint32_t y) { return (*x += y) - y; }
inline void atomicMax(uint32_t* x, uint32_t y) { *x = *x < y ? y : *x; }
inline uint32_t __umulhi(uint32_t x, uint32_t y) { return uint64_t{x} * y >> 32; }
inline uint32_t min(uint32_t x, uint32_t y) { return x < y ? x : y; }
inline uint32_t min(uint32_t x, int y) { return min(x, static_cast<uint32_t>(y)); }
inline int min(int x, int y) { return x < y ? x : y; }

#define pow __builtin_pow
#define sqrt __builtin_sqrt
#define frexp __builtin_frexp
#define ldexp __builtin_ldexp

struct Half {
  _Float16 value;
};

struct Bfloat {
  uint16_t bits;
};

// Rounds to the nearest number whose last `dropped` bits are zero.
inline uint32_t RoundedBits(float x, int dropped) {
  uint32_t bits = __builtin_bit_cast(uint32_t, x), unit = 1u << dropped;
  if (x != x) return 0x7fffffff & -unit;
  return (bits + unit / 2 - 1 + (bits >> dropped & 1)) & -unit;
}

inline float Widen(Half x) { return x.value; }
inline float Widen(Bfloat x) { return __builtin_bit_cast(float, x.bits * 0x10000u); }
inline void Narrow(float x, Half& narrow) { narrow.value = x; }
inline void Narrow(float x, Bfloat& narrow) { narrow.bits = RoundedBits(x, 16) >> 16; }
inline float RoundToTf32(float x) {
  return __builtin_bit_cast(float, RoundedBits(x, 13));
}

inline char* DynamicSharedMemory() { return emulation::shared_begin; }

template <int kWords>
void ExchangeWithLane(uint32_t (&words)[kWords], int distance) {
  // There are two, as a lane may write its next words before another has read these.
  static uint32_t offered[2][emulation::kWarp][kWords];
  auto& lanes = offered[emulation::current->exchanges++ % 2];
  int lane = threadIdx.x % emulation::kWarp;
  memcpy(lanes[lane], words, sizeof(words));
  emulation::Yield();
  memcpy(words, lanes[lane ^ distance], sizeof(words));
}

// The destination is spoilt at once and filled as late as is allowed, so that a missing
// barrier or wait gives NaN.
template <int kBytes>
void StartCopy(char* to, const char* from) {
  using namespace emulation;
  if (to < shared_begin || to + kBytes > shared_end || uintptr_t(to) % kBytes ||
      uintptr_t(from) % kBytes || current->copy_count == kMostCopies) {
    abort();
  }
  memset(to, 0xff, kBytes);
  current->copies[current->copy_count++] = {to, from, kBytes, current->closed_groups};
}

inline void Prefetch(const char*) {}

inline void CloseCopyGroup() { ++emulation::current->closed_groups; }

template <int kPending>
void AwaitCopyGroups() {
  emulation::Fibre& fibre = *emulation::current;
  int kept = 0;
  for (int i = 0; i < fibre.copy_count; ++i) {
    emulation::Copy copy = fibre.copies[i];
    if (copy.group < fibre.closed_groups - kPending) {
      memcpy(copy.to, copy.from, copy.bytes);
    } else {
      fibre.copies[kept++] = copy;
    }
  }
  fibre.copy_count = kept;
}

template <typename Real, int kTerms>
void MultiplyOnTensorCore(const Real (&top)[kTerms], const Real (&bottom)[kTerms],
                          const Real (&column)[kTerms], Real& top_left, Real& top_right,
                          Real& bottom_left, Real& bottom_right) {
  // Two of each, as a lane may write its next factors before another has read these.
  static Real all_rows[2][16][8], all_columns[2][8][8];
  int turn = emulation::current->products++ % 2;
  auto& rows = all_rows[turn];
  auto& columns = all_columns[turn];
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < kTerms; ++i) {
    rows[g][t + 4 * i] = top[i];
    rows[g + 8][t + 4 * i] = bottom[i];
    columns[g][t + 4 * i] = column[i];
  }
  emulation::Yield();
  for (int k = 0; k < 4 * kTerms; ++k) {
    top_left += rows[g][k] * columns[2 * t][k];
    top_right += rows[g][k] * columns[2 * t + 1][k];
    bottom_left += rows[g + 8][k] * columns[2 * t][k];
    bottom_right += rows[g + 8][k] * columns[2 * t + 1][k];
  }
}
