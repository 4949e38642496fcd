// Long sums into small blocks, such as an overlap or an operator's gradient. Each
// thread block adds some terms of one product, and a second kernel adds their parts.

#include "table.cuh"

constexpr int kSums = kTileRows * kTileColumns;
constexpr int kLanes = kThreads / kSums;  // So many threads finish each sum.

// Adds `count` terms of each sum in a fixed order. Thread i gets sum i, if there is
// one.
template <typename Read>
inline Sum AddUp(uint32_t count, Read read) {
  __shared__ Sum lanes[kLanes][kSums];
  uint32_t sum = threadIdx.x % kSums, lane = threadIdx.x / kSums;
  auto add = [](Sum& total, const Sum& term) {
#pragma unroll
    for (int part = 0; part < Sum::size; ++part) total[part] += term[part];
  };
  Sum total = {};
#pragma unroll 8
  for (uint32_t i = lane; i < count; i += kLanes) add(total, read(sum, i));
  lanes[lane][sum] = total;
  __syncthreads();
  if (lane == 0) {
#pragma unroll
    for (int i = 1; i < kLanes; ++i) add(total, lanes[i][sum]);
  }
  return total;
}

inline Sum ContractPart(const char* __restrict__ a, const char* __restrict__ b,
                        const Table& table, const Part part) {
  const Product product = table.products[part.product];
  const Corner corner(table.out[part.block], part.index);
  const Matrices &left = table.a[product.a], &right = table.b[product.b];
  const A* lhs = left.Origin(reinterpret_cast<const A*>(a), corner.matrix);
  const B* rhs = right.Origin(reinterpret_cast<const B*>(b), corner.matrix);
  const uint32_t height = left.height - corner.row,
                 width = right.height - corner.column;
  uint32_t rows[kTileRows], columns[kTileColumns];
#pragma unroll
  for (int r = 0; r < kTileRows; ++r) rows[r] = left.rows.Offset(corner.row + r);
#pragma unroll
  for (int c = 0; c < kTileColumns; ++c) {
    columns[c] = right.rows.Offset(corner.column + c);
  }

  Sum sums[kTileRows][kTileColumns] = {};
  const Side left_terms = left.columns, right_terms = right.columns;
  const uint32_t end = min(product.terms, part.term + TILE_TERMS);
#pragma unroll 2
  for (uint32_t term = part.term + threadIdx.x; term < end; term += kThreads) {
    uint32_t in_a = left_terms.Offset(term), in_b = right_terms.Offset(term);
    A values[kTileRows];
#pragma unroll
    for (int r = 0; r < kTileRows; ++r) {
      values[r] = r < height ? lhs[in_a + rows[r]] : A{};
    }
#pragma unroll
    for (int c = 0; c < kTileColumns; ++c) {
      B value = c < width ? rhs[in_b + columns[c]] : B{};
#pragma unroll
      for (int r = 0; r < kTileRows; ++r) AddProduct(values[r], value, sums[r][c]);
    }
  }

  // The odd pitch spreads a thread's sums over the banks.
  __shared__ Sum staged[kSums][kThreads + 1];
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    staged[i][threadIdx.x] = sums[i / kTileColumns][i % kTileColumns];
  }
  __syncthreads();
  Sum total = AddUp(kThreads, [&](uint32_t sum, uint32_t i) { return staged[sum][i]; });
  return Negated(total, HAS_SIGNS && product.is_negated);
}

inline void AddParts(const Sum* __restrict__ partials, Out* __restrict__ out,
                     const Table& table, const Tile tile) {
  Sum total = AddUp(tile.end - tile.first, [&](uint32_t sum, uint32_t i) {
    return partials[uint64_t{tile.first + i} * kSums + sum];
  });
  const Matrices& target = table.out[tile.block];
  const Corner corner(target, tile.index);
  uint32_t row = corner.row + threadIdx.x / kTileColumns;
  uint32_t column = corner.column + threadIdx.x % kTileColumns;
  if (threadIdx.x < kSums && row < target.height && column < target.width) {
    Out* origin = target.Origin(out, corner.matrix);
    origin[target.rows.Offset(row) + target.columns.Offset(column)] = total;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_PROCESSOR)
    contract(const char* __restrict__ a, const char* __restrict__ b, char* out,
             char* partials, const __grid_constant__ Geometry geometry) {
  ForEachTile(geometry, out, partials, [&](const Table& table, uint32_t number) {
    Sum total = ContractPart(a, b, table, table.tiles[number]);
    if (threadIdx.x < kSums) {
      reinterpret_cast<Sum*>(partials)[uint64_t{number} * kSums + threadIdx.x] = total;
    }
    if (IS_OPERAND) __syncthreads();  // The next tile takes over the shared memory.
  });
}

extern "C" __global__ void __launch_bounds__(kThreads)
    add_partials(const char*, const char*, Out* out, Sum* partials,
                 const __grid_constant__ Geometry geometry) {
  auto add = [&](const Table& table, uint32_t number) {
    AddParts(partials, out, table, table.adding_tiles[number]);
    if (IS_OPERAND) __syncthreads();  // The next tile takes over the shared memory.
  };
  ForEachTile<true>(geometry, reinterpret_cast<char*>(out),
                    reinterpret_cast<char*>(partials), add);
}
