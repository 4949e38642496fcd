// The grouped product. Each thread block takes one tile of one block of the result
// through all of that block's products, whose terms pass through shared memory.

#include "panel.cuh"

using PanelA = Panel<A, kTileRows, A_BY_ROWS>;
using PanelB = Panel<B, kTileColumns, B_BY_ROWS>;

constexpr int kStages = STAGES, kStageBytes = PanelA::kBytes + PanelB::kBytes;
constexpr int kWarpsDown = WARPS_DOWN, kWarpsAcross = kThreads / 32 / kWarpsDown;

// A warp's sums are fragments of 16 rows by 8 columns. The warps take the fragments in
// turn, so that they share a tile evenly even where the block's edge cuts it short.
constexpr int kDown = kTileRows / 16 / kWarpsDown;
constexpr int kAcross = kTileColumns / 8 / kWarpsAcross;
constexpr int kRowStep = 16 * kWarpsDown, kColumnStep = 8 * kWarpsAcross;

// A template only so that the branch for the other kind of arithmetic is discarded.
template <bool kOnTensorCores, typename Real>
class Fragments {
 public:
  // The block has so many rows and columns from the tile's corner on.
  Fragments(uint32_t height, uint32_t width)
      : down_((min(height, kTileRows) + kRowStep - 1 - top()) / kRowStep),
        across_((min(width, kTileColumns) + kColumnStep - 1 - left()) / kColumnStep) {}

  void Add(const char* stage, uint32_t terms) {
    if (kOnTensorCores && down_ == kDown && across_ == kAcross && terms > kDepth - 4) {
#pragma unroll
      for (int term = 0; term < kDepth; term += 4) AddStep<kDown, kAcross>(stage, term);
    } else if (down_ > 0 && across_ > 0) {
      AddWithin<kDown, kAcross>(stage, terms);
    }
  }

  // Terms are copied as they are, so it is the sums that change their sign.
  void SetSign(bool is_negated) {
    if (!HAS_SIGNS || is_negated == is_negated_) return;
    is_negated_ = is_negated;
#pragma unroll
    for (auto& row : sums_) {
#pragma unroll
      for (Sum& sum : row) sum = Negated(sum);
    }
  }

  void Store(Out* out, const Matrices& block, const Corner& corner) const {
    Out* origin = block.Origin(out, corner.matrix);
    const Side rows = block.rows, columns = block.columns;
    const uint32_t height = block.height, width = block.width;
#pragma unroll
    for (int c = 0; c < 2 * kAcross; ++c) {
      uint32_t column = corner.column + Column(c), offset = columns.Offset(column);
#pragma unroll
      for (int r = 0; r < 2 * kDown; ++r) {
        uint32_t row = corner.row + Row(r);
        if (row < height && column < width) {
          origin[offset + rows.Offset(row)] = Convert<Out>(sums_[r][c]);
        }
      }
    }
  }

 private:
  static uint32_t top() { return threadIdx.x / 32 % kWarpsDown * 16; }
  static uint32_t left() { return threadIdx.x / 32 / kWarpsDown * 8; }
  static uint32_t group() { return threadIdx.x % 32 / 4; }
  static uint32_t member() { return threadIdx.x % 4; }

  // Where a thread's sums lie in the tile. hardware.cuh describes the layout.
  static uint32_t Row(int r) { return top() + r / 2 * kRowStep + r % 2 * 8 + group(); }
  static uint32_t Column(int c) {
    return left() + c / 2 * kColumnStep + 2 * member() + c % 2;
  }

  // Finds the code for just the fragments that lie within the block.
  template <int kRows, int kColumns>
  void AddWithin(const char* stage, uint32_t terms) {
    if constexpr (kRows > 1) {
      if (down_ < kRows) return AddWithin<kRows - 1, kColumns>(stage, terms);
    }
    AddAcross<kRows, kColumns>(stage, terms);
  }

  template <int kRows, int kColumns>
  void AddAcross(const char* stage, uint32_t terms) {
    if constexpr (kColumns > 1) {
      if (across_ < kColumns) return AddAcross<kRows, kColumns - 1>(stage, terms);
    }
#pragma unroll 1
    for (uint32_t term = 0; term < terms; term += kOnTensorCores ? 4 : 1) {
      AddStep<kRows, kColumns>(stage, term);
    }
  }

  // Adds four terms on tensor cores, and otherwise one.
  template <int kRows, int kColumns>
  void AddStep(const char* stage, uint32_t term) {
    const char* second = stage + PanelA::kBytes;
    if (kOnTensorCores) term += member();
    A rows[2 * kRows];
#pragma unroll
    for (int r = 0; r < 2 * kRows; ++r) {
      rows[r] = At<A>(stage + PanelA::Place(Row(r), term));
    }
#pragma unroll
    for (int c = 0; c < 2 * kColumns; c += kOnTensorCores ? 2 : 1) {
      // A lane gives a tensor core another column than those that it sums.
      uint32_t place =
          kOnTensorCores ? left() + c / 2 * kColumnStep + group() : Column(c);
      B column = At<B>(second + PanelB::Place(place, term));
#pragma unroll
      for (int r = 0; r < 2 * kRows; r += kOnTensorCores ? 2 : 1) {
        if constexpr (kOnTensorCores) {
          Multiply(rows[r], rows[r + 1], column, r, c);
        } else {
          AddProduct(rows[r], column, sums_[r][c]);
        }
      }
    }
  }

  void Multiply(const A& upper, const A& lower, const B& column, int r, int c) {
#pragma unroll
    for (int p = 0; p < A::size; ++p) {
#pragma unroll
      for (int q = 0; q < B::size; ++q) {
        if ((p ^ q) >= Sum::size) continue;
        const Real above[] = {upper[p]}, below[] = {lower[p]};
        const Real factor[] = {p && q ? -column[q] : column[q]};
        MultiplyOnTensorCore(above, below, factor, sums_[r][c][p ^ q],
                             sums_[r][c + 1][p ^ q], sums_[r + 1][c][p ^ q],
                             sums_[r + 1][c + 1][p ^ q]);
      }
    }
  }

  uint32_t down_, across_;
  bool is_negated_ = false;
  Sum sums_[2 * kDown][2 * kAcross] = {};
};

inline void ContractTile(const char* __restrict__ a, const char* __restrict__ b,
                         char* __restrict__ out, const Table& table, const Tile tile) {
  const Matrices& target = table.out[tile.block];
  const Corner corner(target, tile.index);
  char* const stages = DynamicSharedMemory();

  PanelA left;
  PanelB right;
  uint32_t next_product = tile.first, term = 0, terms = 0, sign = 0;
  constexpr uint32_t kSignBit = 0x80;
  // Starts to fill a stage, and returns its number of terms with their sign: 0 once all
  // are under way.
  auto start = [&](uint32_t stage) {
    if (term == terms && next_product < tile.end) {
      const Product product = table.products[next_product++];
      left.Open(a, table.a[product.a], corner.matrix, corner.row);
      right.Open(b, table.b[product.b], corner.matrix, corner.column);
      term = 0, terms = product.terms;
      sign = HAS_SIGNS && product.is_negated ? kSignBit : 0;
    }
    uint32_t count = min(terms - term, kDepth);
    if (count > 0) {
      left.Copy(stages + stage * kStageBytes, term, count);
      right.Copy(stages + stage * kStageBytes + PanelA::kBytes, term, count);
      term += count;
    }
    CloseCopyGroup();
    return count > 0 ? count | sign : 0;
  };

  static_assert(2 <= kStages && kStages <= 4);
  uint32_t counts = 0;  // A byte for each stage that is under way, from the oldest.
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) counts |= start(stage) << 8 * stage;

  Fragments<ON_TENSOR_CORES, Real> fragments(target.height - corner.row,
                                             target.width - corner.column);
#pragma unroll 1
  for (uint32_t stage = 0, spent = kStages - 1; counts != 0; counts >>= 8) {
    AwaitCopyGroups<kStages - 2>();
    __syncthreads();  // The oldest stage is now full, and all have left the spent one.
    counts |= start(spent) << 8 * (kStages - 1);
    fragments.SetSign(counts & kSignBit);
    fragments.Add(stages + stage * kStageBytes, counts & (kSignBit - 1));
    spent = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  fragments.SetSign(false);
  fragments.Store(reinterpret_cast<Out*>(out), target, corner);
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_PROCESSOR)
    contract(const char* __restrict__ a, const char* __restrict__ b,
             char* __restrict__ out, char* workspace,
             const __grid_constant__ Geometry geometry) {
  ForEachTile(geometry, out, workspace, [&](const Table& table, uint32_t number) {
    ContractTile(a, b, out, table, table.tiles[number]);
    if (IS_OPERAND) __syncthreads();  // The next tile takes over the shared memory.
  });
}
