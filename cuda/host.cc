#include "host.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <vector>

namespace jax_cutensor {
namespace {

using enum BlockMatrices::Side;

// A tile's sums and its copies of the operands fit a core's L2 cache together, and a
// patch's sums fit its registers.
constexpr uint32_t kTileRows = 192, kTileColumns = 96, kTileTerms = 128;
constexpr uint32_t kPatchRows = 8, kPatchColumns = 4;
constexpr uint64_t kWorkOfAThread = 1 << 19;  // Less does not repay waking one.

using Vector = double __attribute__((vector_size(32), aligned(8), may_alias));

struct Scratch {
  double rows[2][kTileRows * kTileTerms];
  double columns[2][kTileColumns * kTileTerms];
  double sums[2][kTileColumns * kTileRows];  // Column after column.
};

struct Extents {
  uint32_t rows, columns, terms;
};

// Both operands are in strips of a patch's width, each of which is term after term.
[[gnu::always_inline]] inline void AddPatches(const double* rows, const double* columns,
                                              double sign, Extents tile, double* sums) {
  for (uint32_t column = 0; column < tile.columns; column += kPatchColumns) {
    for (uint32_t row = 0; row < tile.rows; row += kPatchRows) {
      const auto* a = reinterpret_cast<const Vector*>(rows + row * tile.terms);
      const double* b = columns + column * tile.terms;
      Vector patch[kPatchColumns][2] = {};
      for (uint32_t term = 0; term < tile.terms; ++term, a += 2, b += kPatchColumns) {
#pragma GCC unroll 4
        for (uint32_t c = 0; c < kPatchColumns; ++c) {
          patch[c][0] += a[0] * b[c];
          patch[c][1] += a[1] * b[c];
        }
      }
#pragma GCC unroll 4
      for (uint32_t c = 0; c < kPatchColumns; ++c) {
        auto* to = reinterpret_cast<Vector*>(sums + (column + c) * kTileRows + row);
        to[0] += sign * patch[c][0];
        to[1] += sign * patch[c][1];
      }
    }
  }
}

#ifdef __x86_64__
[[gnu::target("fma")]] void AddFusedPatches(const double* rows, const double* columns,
                                            double sign, Extents tile, double* sums) {
  AddPatches(rows, columns, sign, tile, sums);
}
#endif

void AddProduct(const double* rows, const double* columns, double sign, Extents tile,
                double* sums) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("fma")) {
    return AddFusedPatches(rows, columns, sign, tile, sums);
  }
#endif
  AddPatches(rows, columns, sign, tile, sums);
}

// Lists where a side's indices lie in a block, from `first` on.
void ListOffsets(std::span<const BlockMatrices::Mode> modes, uint32_t first,
                 uint32_t count, uint32_t* offsets) {
  auto fastest = modes.empty() ? BlockMatrices::Mode{1, 0} : modes[0];
  for (uint32_t done = 0; done < count;) {
    uint32_t rest = first + done, offset = 0;
    uint32_t run = std::min(count - done, fastest.extent - rest % fastest.extent);
    for (auto [extent, stride] : modes)
      offset += rest % extent * stride, rest /= extent;
    for (uint32_t i = 0; i < run; ++i) offsets[done + i] = offset + i * fastest.stride;
    done += run;
  }
}

// Some rows and columns of one matrix of a block.
template <typename Real>
struct Window {
  Window(const BlockMatrices& tensor, HostBuffer buffer, uint32_t block, uint32_t batch,
         std::array<uint32_t, 2> first, std::array<uint32_t, 2> size)
      : parts(buffer.parts), row_count(size[0]), column_count(size[1]) {
    uint32_t matrix;
    ListOffsets(tensor.Modes(block, kBatch), batch, 1, &matrix);
    ListOffsets(tensor.Modes(block, kRows), first[0], row_count, rows);
    ListOffsets(tensor.Modes(block, kColumns), first[1], column_count, columns);
    origin = static_cast<Real*>(buffer.data) + (tensor.Offset(block) + matrix) * parts;
  }

  // The last strip is filled up with the last row, whose further sums are dropped.
  template <uint32_t kWidth>
  void CopyStrips(size_t part, double* to) const {
    for (uint32_t row = 0; row < row_count; row += kWidth) {
      const Real* from[kWidth];
      for (uint32_t i = 0; i < kWidth; ++i) {
        from[i] = origin + rows[std::min(row + i, row_count - 1)] * parts + part;
      }
      for (uint32_t column = 0; column < column_count; ++column) {
        size_t offset = columns[column] * parts;
        for (uint32_t i = 0; i < kWidth; ++i) *to++ = from[i][offset];
      }
    }
  }

  void Store(size_t part, const double* sums) const {
    for (uint32_t column = 0; column < column_count; ++column, sums += kTileRows) {
      Real* to = origin + columns[column] * parts + part;
      for (uint32_t row = 0; row < row_count; ++row) {
        to[rows[row] * parts] = static_cast<Real>(sums[row]);
      }
    }
  }

  Real* origin;
  size_t parts;
  uint32_t row_count, column_count;
  uint32_t rows[kTileRows], columns[std::max(kTileColumns, kTileTerms)];
};

struct Job {
  const Blocks& blocks;
  HostBuffer lhs, rhs, out;
  bool is_double;
  std::vector<uint64_t> starts = {0};  // Of each block's tiles, and then their end.
  std::atomic<uint64_t> taken = 0, done = 0;
};

template <typename Real>
void ContractTile(const Job& job, uint32_t block, uint32_t index, Scratch& scratch) {
  const Blocks& blocks = job.blocks;
  uint32_t height = blocks.out.Size(block, kRows);
  uint32_t width = blocks.out.Size(block, kColumns);
  uint32_t down = CeilDiv(height, kTileRows), across = CeilDiv(width, kTileColumns);
  uint32_t column = index % across * kTileColumns;
  uint32_t row = index / across % down * kTileRows, batch = index / across / down;
  Extents tile{std::min(kTileRows, height - row),
               std::min(kTileColumns, width - column), 0};
  for (size_t part = 0; part < job.out.parts; ++part) {
    for (uint32_t c = 0; c < CeilDiv(tile.columns, kPatchColumns) * kPatchColumns;
         ++c) {
      std::fill_n(scratch.sums[part] + c * kTileRows,
                  CeilDiv(tile.rows, kPatchRows) * kPatchRows, 0.0);
    }
  }
  for (uint32_t i = blocks.starts[block]; i < blocks.starts[block + 1]; ++i) {
    auto [lhs, rhs, is_negated] = blocks.products[i];
    uint32_t terms = blocks.lhs.Size(lhs, kColumns);
    for (uint32_t term = 0; term < terms; term += kTileTerms) {
      tile.terms = std::min(kTileTerms, terms - term);
      Window<Real> a(blocks.lhs, job.lhs, lhs, batch, {row, term},
                     {tile.rows, tile.terms});
      Window<Real> b(blocks.rhs, job.rhs, rhs, batch, {column, term},
                     {tile.columns, tile.terms});
      for (size_t part = 0; part < b.parts; ++part) {
        b.template CopyStrips<kPatchColumns>(part, scratch.columns[part]);
      }
      for (size_t p = 0; p < a.parts; ++p) {
        a.template CopyStrips<kPatchRows>(p, scratch.rows[p]);
        for (size_t q = 0; q < b.parts; ++q) {
          if ((p ^ q) >= job.out.parts) continue;  // The result keeps the real part.
          AddProduct(scratch.rows[p], scratch.columns[q],
                     (p && q) != is_negated ? -1 : 1, tile, scratch.sums[p ^ q]);
        }
      }
    }
  }
  Window<Real> out(blocks.out, job.out, block, batch, {row, column},
                   {tile.rows, tile.columns});
  for (size_t part = 0; part < out.parts; ++part) out.Store(part, scratch.sums[part]);
}

// A helper that starts late finds no tile, and so touches nothing that is the caller's.
void TakeTiles(Job& job, Scratch& scratch) {
  for (uint64_t tile; (tile = job.taken++) < job.starts.back();) {
    auto start = std::ranges::upper_bound(job.starts, tile) - 1;
    auto contract = job.is_double ? ContractTile<double> : ContractTile<float>;
    contract(job, static_cast<uint32_t>(start - job.starts.begin()),
             static_cast<uint32_t>(tile - *start), scratch);
    if (++job.done == job.starts.back()) job.done.notify_one();
  }
}

// Each thread keeps its own. It is null if there is no memory for one.
Scratch* OwnScratch() {
  thread_local std::unique_ptr<Scratch> scratch;
  if (!scratch) scratch.reset(new (std::nothrow) Scratch);
  return scratch.get();
}

}  // namespace

void ContractOnHost(const Blocks& blocks, HostBuffer lhs, HostBuffer rhs,
                    HostBuffer out, bool is_double, const Helpers& helpers) {
  Scratch* scratch = OwnScratch();
  if (!scratch) throw std::bad_alloc();
  std::shared_ptr<Job> job(new Job{blocks, lhs, rhs, out, is_double});
  uint64_t work = 0;
  for (uint32_t block = 0; block < blocks.out.count(); ++block) {
    uint32_t rows = blocks.out.Size(block, kRows);
    uint32_t columns = blocks.out.Size(block, kColumns);
    uint64_t batch = blocks.out.Size(block, kBatch);
    job->starts.push_back(job->starts.back() + batch * CeilDiv(rows, kTileRows) *
                                                   CeilDiv(columns, kTileColumns));
    for (uint32_t i = blocks.starts[block]; i < blocks.starts[block + 1]; ++i) {
      work += batch * (rows + kPatchRows) * (columns + kPatchColumns) *
              blocks.lhs.Size(blocks.products[i].lhs, kColumns);
    }
  }
  uint64_t tiles = job->starts.back();
  uint64_t threads = std::min<uint64_t>({helpers.count, tiles, work / kWorkOfAThread});
  for (uint64_t thread = 1; thread < threads; ++thread) {
    helpers.schedule([job] {
      if (Scratch* own = OwnScratch()) TakeTiles(*job, *own);
    });
  }
  TakeTiles(*job, *scratch);
  for (uint64_t done; (done = job->done) < tiles;) job->done.wait(done);
}

}  // namespace jax_cutensor
