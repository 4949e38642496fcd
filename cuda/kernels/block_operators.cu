// Small operators on large blocks. Each thread reads a few rows of `a` straight into
// registers, and all threads read the same entries of `b`, which the L1 cache serves.

#include "table.cuh"

constexpr int kRows = kTileRows / kThreads;
constexpr int kTermsAtOnce = 4;  // Their loads are all in flight together.

inline void ContractTile(const char* __restrict__ a, const char* __restrict__ b,
                         char* __restrict__ out, const Table& table, const Tile tile) {
  const Matrices& target = table.out[tile.block];
  // Each product is read one round ahead, which shortens the chain of dependent loads.
  Product next = {};
  if (tile.first < tile.end) next = table.products[tile.first];
  const uint32_t height = target.height, width = target.width;
  const Corner corner(target, tile.index);
  const uint32_t first_row = corner.row + threadIdx.x;
  if (first_row >= height) return;

  Sum sums[kRows][kTileColumns] = {};
#pragma unroll 1
  for (uint32_t i = tile.first; i < tile.end; ++i) {
    const Product product = next;
    if (i + 1 < tile.end) next = table.products[i + 1];
    const Matrices &left = table.a[product.a], &right = table.b[product.b];
    const A* state = left.Origin(reinterpret_cast<const A*>(a), corner.matrix);
    const B* entries = right.Origin(reinterpret_cast<const B*>(b), corner.matrix);
    // Rows and columns past the edge repeat the last, and their sums are dropped.
    uint32_t rows[kRows], columns[kTileColumns];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      rows[r] = left.rows.Offset(min(first_row + r * kThreads, height - 1));
    }
#pragma unroll
    for (int c = 0; c < kTileColumns; ++c) {
      columns[c] = right.rows.Offset(min(corner.column + c, width - 1));
    }

#pragma unroll 1
    for (uint32_t term = 0; term < product.terms; term += kTermsAtOnce) {
      A values[kTermsAtOnce][kRows];
#pragma unroll
      for (int k = 0; k < kTermsAtOnce; ++k) {
        bool exists = term + k < product.terms;
        uint32_t offset = left.columns.Offset(term + k);
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          values[k][r] = exists ? state[offset + rows[r]] : A{};
        }
      }
#pragma unroll
      for (int k = 0; k < kTermsAtOnce; ++k) {
        bool exists = term + k < product.terms;
        uint32_t offset = right.columns.Offset(term + k);
#pragma unroll
        for (int c = 0; c < kTileColumns; ++c) {
          B entry = exists ? entries[offset + columns[c]] : B{};
          if (HAS_SIGNS) entry = Negated(entry, product.is_negated);
#pragma unroll
          for (int r = 0; r < kRows; ++r) AddProduct(values[k][r], entry, sums[r][c]);
        }
      }
    }
  }

  Out* origin = target.Origin(reinterpret_cast<Out*>(out), corner.matrix);
  const Side down = target.rows, across = target.columns;
#pragma unroll
  for (int c = 0; c < kTileColumns; ++c) {
    uint32_t offset = across.Offset(corner.column + c);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      uint32_t row = first_row + r * kThreads;
      if (row < height && corner.column + c < width) {
        origin[offset + down.Offset(row)] = sums[r][c];
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_PROCESSOR)
    contract(const char* __restrict__ a, const char* __restrict__ b,
             char* __restrict__ out, char* workspace,
             const __grid_constant__ Geometry geometry) {
  ForEachTile(geometry, out, workspace, [&](const Table& table, uint32_t number) {
    ContractTile(a, b, out, table, table.tiles[number]);
  });
}
