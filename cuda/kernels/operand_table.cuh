// Lets the block-sparse kernels take their table as an operand. It is part of
// table.cuh.
//
// Two kernels run first. `clear` zeroes what no tile will write, and `check` makes sure
// that no tile reaches outside a buffer. If one would, the whole result becomes NaN.

#pragma once

#include "operands.cuh"

using Geometry = Operands;

constexpr uint64_t kRecordBytes = 16, kLargestIndex = (1u << 31) - 1;

enum Section { kOfA, kOfB, kOfOut, kProducts, kTiles, kAddingTiles, kSections };

struct Header {
  template <typename Item>
  const Item* Start(Section section) const {
    const char* table = reinterpret_cast<const char*>(this);
    return reinterpret_cast<const Item*>(table + starts[section] * kRecordBytes);
  }

  template <typename Item>
  uint64_t Count(Section section) const {
    return (starts[section + 1] - starts[section]) * kRecordBytes / sizeof(Item);
  }

  Table Sections() const {
    return {Start<Matrices>(kOfA),
            Start<Matrices>(kOfB),
            Start<Matrices>(kOfOut),
            Start<Product>(kProducts),
            Start<If<IS_SPLIT, Part, Tile>>(kTiles),
            Start<Tile>(kAddingTiles)};
  }

  uint64_t starts[kSections + 1];  // In records, and then the last one's end.
  uint64_t covered;  // The tiles write so many of the result's first entries.
};

// The verdict lies in the workspace, after the partial sums.
inline uint64_t RoomForParts(const Operands& operands) {
  return (operands.workspace_bytes / kRecordBytes - 1) * kRecordBytes;
}

inline uint32_t& IsBad(const Operands& operands, char* workspace) {
  return At<uint32_t>(workspace + RoomForParts(operands));
}

// Whether the side has `size` indices. It adds the largest offset of one to `reach`.
inline bool IsSound(const Side& side, uint32_t size, uint64_t& reach) {
  uint64_t indices = 1;
  for (Mode mode : side.modes) {
    indices *= mode.extent;
    if (indices == 0 || indices > kLargestIndex || mode.shift > 31) return false;
    uint64_t extent = mode.extent, power = uint64_t{1} << mode.shift;
    if (extent > power || 2 * extent <= power) return false;
    if (mode.reciprocal != ((power - extent) << 32) / extent + 1) return false;
    reach += (extent - 1) * mode.stride;
    if (reach > kLargestIndex) return false;
  }
  return indices == size;
}

inline bool IsSound(const Matrices& block, uint64_t entries) {
  uint64_t reach = 0;
  return IsSound(block.rows, block.height, reach) &&
         IsSound(block.columns, block.width, reach) &&
         IsSound(block.batch, block.count, reach) && block.offset < entries &&
         reach < entries - block.offset;
}

// Whether a tile starts within a block of the result, which its products fit.
inline bool IsSound(const Header& header, Tile tile) {
  const Table table = header.Sections();
  if (tile.block >= header.Count<Matrices>(kOfOut)) return false;
  const Matrices& out = table.out[tile.block];
  if (out.height - 1 >= kLargestIndex || out.width - 1 >= kLargestIndex) return false;
  if (Corner(out, tile.index).matrix >= out.count) return false;
  if (tile.first > tile.end || tile.end > header.Count<Product>(kProducts))
    return false;
  for (uint32_t i = tile.first; i < tile.end; ++i) {
    Product product = table.products[i];
    if (product.a >= header.Count<Matrices>(kOfA)) return false;
    if (product.b >= header.Count<Matrices>(kOfB)) return false;
    const Matrices &a = table.a[product.a], &b = table.b[product.b];
    if (a.height != out.height || b.height != out.width) return false;
    if (a.width != product.terms || b.width != product.terms) return false;
    if (a.count != out.count || b.count != out.count) return false;
  }
  return true;
}

inline bool IsSound(const Header& header, Part part) {
  return IsSound(header,
                 Tile{part.block, part.index, part.product, part.product + 1}) &&
         part.term <= kLargestIndex;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    clear(const char*, const char*, char* out, char* workspace,
          const __grid_constant__ Operands operands) {
  FillOverGrid(out, operands.out_bytes, At<Header>(operands.table).covered, Out{});
  OverGrid(0, 1, [&](uint64_t) { IsBad(operands, workspace) = false; });
}

extern "C" __global__ void __launch_bounds__(kThreads)
    check(const char*, const char*, char*, char* workspace,
          const __grid_constant__ Operands operands) {
  auto require = [&](bool condition) {
    if (!condition) IsBad(operands, workspace) = true;
    return condition;
  };
  const Header& header = At<Header>(operands.table);
  uint64_t end = header.starts[kSections];
  if (!require(end <= operands.table_bytes / kRecordBytes && end <= kLargestIndex))
    return;
  for (int section = 0; section < kSections; ++section) {
    if (!require(header.starts[section] <= header.starts[section + 1])) return;
  }

  auto check_blocks = [&](Section section, uint64_t entries) {
    OverGrid(0, header.Count<Matrices>(section), [&](uint64_t i) {
      require(IsSound(header.Start<Matrices>(section)[i], entries));
    });
  };
  check_blocks(kOfA, operands.a_bytes / sizeof(A));
  check_blocks(kOfB, operands.b_bytes / sizeof(B));
  check_blocks(kOfOut, operands.out_bytes / sizeof(Out));
  const Table table = header.Sections();
  uint64_t tiles = header.Count<Tile>(kTiles);
  OverGrid(0, tiles, [&](uint64_t i) { require(IsSound(header, table.tiles[i])); });
  if (!IS_SPLIT) return;
  require(tiles * kTileRows * kTileColumns * sizeof(Sum) <= RoomForParts(operands));
  OverGrid(0, header.Count<Tile>(kAddingTiles), [&](uint64_t i) {
    Tile tile = table.adding_tiles[i];
    require(IsSound(header, Tile{tile.block, tile.index, 0, 0}) &&
            tile.first <= tile.end && tile.end <= tiles);
  });
}

// The host does not know how many tiles there are, so each thread block takes several.
template <bool kAdds = false, typename Job>
inline void ForEachTile(const Operands& operands, char* out, char* workspace, Job job) {
  if (IsBad(operands, workspace)) {
    return FillOverGrid(out, operands.out_bytes, 0, kNanBits);
  }
  const Header& header = At<Header>(operands.table);
  auto tiles = static_cast<uint32_t>(header.Count<Tile>(kAdds ? kAddingTiles : kTiles));
#pragma unroll 1
  for (uint32_t number = blockIdx.x; number < tiles; number += gridDim.x) {
    job(header.Sections(), number);
  }
}
