// The table from which the block-sparse kernels read their work. cuda/table.cc lays it
// out. The macros are the fields of `Variant`, in
// jax_cutensor/sparse/_algorithms/launches.py.

#pragma once

#include "numbers.cuh"

using A = A_TYPE;
using B = B_TYPE;
using Out = OUT_TYPE;
using Real = If<IS_DOUBLE, double, float>;
using Sum = Packed<Real, Out::size>;

constexpr int kThreads = THREADS, kModes = MODES;
constexpr int kTileRows = TILE_ROWS, kTileColumns = TILE_COLUMNS;

struct alignas(16) Mode {
  uint32_t extent, reciprocal, shift, stride;
};

// The modes that one index of a matrix runs through, from the fastest.
struct Side {
  // In elements from the block's start. It means nothing for an index out of range.
  uint32_t Offset(uint32_t index) const {
    uint32_t offset = 0;
#pragma unroll
    for (int i = 0; i < kModes - 1; ++i) {
      Mode mode = modes[i];
      uint32_t rest = (__umulhi(index, mode.reciprocal) + index) >> mode.shift;
      offset += (index - rest * mode.extent) * mode.stride;
      index = rest;
    }
    return offset + index * modes[kModes - 1].stride;
  }

  Mode modes[kModes];
};

// A block, as a batch of matrices. The columns of both operands are the sum's terms.
struct alignas(16) Matrices {
  template <typename Number>
  Number* Origin(Number* buffer, uint32_t matrix) const {
    return buffer + offset + (matrix == 0 ? 0 : batch.Offset(matrix));
  }

  uint64_t offset;
  uint32_t height, width, count;
  Side rows, columns, batch;
};

static_assert(sizeof(Matrices) == 32 + 48 * kModes);

struct alignas(16) Product {
  uint32_t a, b, terms, is_negated;
};

// The work of one thread block: the tile of that `index` in a `block` of the result,
// and a range of the products, or of the partial sums, that add up to it.
struct alignas(16) Tile {
  uint32_t block, index, first, end;
};

// The same where a sum is split: some terms of one product.
struct alignas(16) Part {
  uint32_t block, index, product, term;
};

struct Table {
  const Matrices *a, *b, *out;
  const Product* products;
  const If<IS_SPLIT, Part, Tile>* tiles;
  const Tile* adding_tiles;
};

// Where a tile starts in its block.
struct Corner {
  Corner(const Matrices& block, uint32_t index) {
    uint32_t across = (block.width + kTileColumns - 1) / kTileColumns;
    uint32_t down = (block.height + kTileRows - 1) / kTileRows;
    column = index % across * kTileColumns;
    row = index / across % down * kTileRows;
    matrix = index / across / down;
  }

  uint32_t row, column, matrix;
};

template <typename Number>
inline Number Negated(Number x, bool is_negated = true) {
#pragma unroll
  for (int part = 0; part < Number::size; ++part)
    x[part] = is_negated ? -x[part] : x[part];
  return x;
}

// A real sum of complex factors skips its imaginary part.
inline void AddProduct(const A& a, const B& b, Sum& sum) {
#pragma unroll
  for (int p = 0; p < A::size; ++p) {
#pragma unroll
    for (int q = 0; q < B::size; ++q) {
      if ((p ^ q) < Sum::size) sum[p ^ q] += Real{a[p]} * (p && q ? -b[q] : b[q]);
    }
  }
}

#if IS_OPERAND
#include "operand_table.cuh"
#else
// The shim has checked the table, and starts a thread block for each tile.
using Geometry = Table;

template <bool kAdds = false, typename Job>
inline void ForEachTile(const Geometry& table, char*, char*, Job job) {
  job(table, blockIdx.x);
}
#endif
