// What a kernel is compiled for. The macros are the fields of `Variant`, in
// jax_cutensor/_algorithms/tiled/variant.py. No extent, stride or order of modes is
// among them.

#pragma once

#include "numbers.cuh"

// The rows of a tile come from `a`, and its columns from `b`.
using A = A_TYPE;
using B = B_TYPE;
using Out = OUT_TYPE;
constexpr bool kConjugateA = CONJUGATE_A, kConjugateB = CONJUGATE_B;

constexpr int kThreads = THREADS;
constexpr int kBlocksPerProcessor = BLOCKS_PER_PROCESSOR;
// The tiles of an operand that shared memory holds. With one, a block takes only one.
constexpr int kStages = STAGES;

// Each thread holds this many sums. On tensor cores, both are even.
constexpr int kRows = ROWS, kColumns = COLUMNS;
constexpr bool kOnTensorCores = ON_TENSOR_CORES;
constexpr bool kHasTail = HAS_TAIL;  // A tensor core may get too few terms.

// The bytes of one access to each tensor, and the accesses of one thread to a tile.
constexpr int kBytesA = A_BYTES, kCopiesA = A_COPIES;
constexpr int kBytesB = B_BYTES, kCopiesB = B_COPIES;
constexpr int kBytesOut = OUT_BYTES, kCopiesOut = OUT_COPIES;
constexpr bool kIsResident = kCopiesB == 0;  // A block copies one tile of `b`, once.
constexpr bool kIsStaged = kCopiesOut > 0;   // Sums leave through shared memory.

constexpr bool kIsSliced = IS_SLICED;  // Several threads share each sum.
constexpr bool kIsSplit = IS_SPLIT;    // Several blocks do.

// In bytes from a tile's origin.
using Offset = If<HAS_WIDE_OFFSETS, uint64_t, uint32_t>;

using Real = If<IS_DOUBLE, double, float>;
using Sum = Packed<Real, Out::size>;
using Stored = If<kIsSplit, Sum, Out>;
using Staged = If<kIsSliced, Sum, Stored>;
