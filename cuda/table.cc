#include "table.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <vector>

#include "require.h"
#include "stopwatch.h"

namespace jax_cutensor {

// Bytes in the memory of one device. Like a module's code, they lie outside JAX's pool.
class DeviceCopy {
 public:
  DeviceCopy(const ActiveDevice& device, size_t bytes) : ordinal_(device.ordinal()) {
    GetDriver().Allocate(&address_, bytes);
  }

  ~DeviceCopy() {
    std::optional<ActiveDevice> device;
    WarnOnFailure([&] { device.emplace(ordinal_); });
    WarnOnFailure([&] { GetDriver().Free(address_); });
  }

  DeviceCopy(const DeviceCopy&) = delete;
  DeviceCopy& operator=(const DeviceCopy&) = delete;

  CUdeviceptr address() const { return address_; }

 private:
  int ordinal_;
  CUdeviceptr address_;
};

namespace {

using enum BlockMatrices::Side;

// Exported programs hold kernels that read these records, so they cannot change.
using Record = std::array<uint32_t, 4>;
using Records = std::vector<Record>;

constexpr uint32_t kMostModes = 16, kLongestTile = 1 << 20;
constexpr uint64_t kMostTiles = 1 << 26;

// With these, a multiplication and a shift divide any number under 2^31 by the extent.
Record WithReciprocal(BlockMatrices::Mode mode) {
  auto shift = static_cast<uint32_t>(std::bit_width(mode.extent - 1));
  uint64_t excess = (uint64_t{1} << shift) - mode.extent;
  auto reciprocal = static_cast<uint32_t>((excess << 32) / mode.extent + 1);
  return {mode.extent, reciprocal, shift, mode.stride};
}

void AppendMatrices(const BlockMatrices& tensor, uint32_t modes, Records& table) {
  for (uint32_t block = 0; block < tensor.count(); ++block) {
    uint64_t offset = tensor.Offset(block);
    table.push_back({static_cast<uint32_t>(offset), static_cast<uint32_t>(offset >> 32),
                     tensor.Size(block, kRows), tensor.Size(block, kColumns)});
    table.push_back({tensor.Size(block, kBatch), 0, 0, 0});
    for (auto side : BlockMatrices::kSides) {
      auto own = tensor.Modes(block, side);
      Require(own.size() <= modes, "a side has more modes than the kernel takes");
      for (auto mode : own) table.push_back(WithReciprocal(mode));
      table.insert(table.end(), modes - own.size(), WithReciprocal({1, 0}));
    }
  }
}

void AppendProducts(const Blocks& blocks, Records& table) {
  for (auto [lhs, rhs, is_negated] : blocks.products) {
    table.push_back({lhs, rhs, blocks.lhs.Size(lhs, kColumns), is_negated});
  }
}

// The work of each thread block, in the first kernel and in the one that adds.
struct Tiles {
  Tiles(const Blocks& blocks, std::span<const int32_t> order, const Tiling& tiling) {
    std::vector<bool> is_listed(blocks.out.count());
    Require(order.size() == is_listed.size(), "the order lacks a block");
    for (int32_t entry : order) {
      auto block = static_cast<uint32_t>(entry);
      Require(block < is_listed.size() && !is_listed[block], "the order lacks a block");
      is_listed[block] = true;
      uint32_t count = CeilDiv(blocks.out.Size(block, kRows), tiling.rows) *
                       CeilDiv(blocks.out.Size(block, kColumns), tiling.columns) *
                       blocks.out.Size(block, kBatch);
      uint32_t first = blocks.starts[block], end = blocks.starts[block + 1];
      for (uint32_t index = 0; index < count; ++index) {
        if (tiling.terms == 0) {
          Add(contracting, {block, index, first, end});
          continue;
        }
        auto first_part = static_cast<uint32_t>(contracting.size());
        for (uint32_t product = first; product < end; ++product) {
          uint32_t terms = blocks.lhs.Size(blocks.products[product].lhs, kColumns);
          for (uint32_t term = 0; term < terms; term += tiling.terms) {
            Add(contracting, {block, index, product, term});
          }
        }
        Add(adding,
            {block, index, first_part, static_cast<uint32_t>(contracting.size())});
      }
    }
    Require(!contracting.empty(), "there is nothing to launch");
  }

  static void Add(Records& tiles, Record tile) {
    Require(tiles.size() < kMostTiles, "there are too many tiles");
    tiles.push_back(tile);
  }

  Records contracting, adding;
};

// Appends the six sections, and returns the record at which each starts.
std::vector<uint64_t> AppendSections(const Blocks& blocks, const Tiles& tiles,
                                     uint32_t modes, Records& table) {
  std::vector<uint64_t> starts;
  for (const BlockMatrices* tensor : {&blocks.lhs, &blocks.rhs, &blocks.out}) {
    starts.push_back(table.size());
    AppendMatrices(*tensor, modes, table);
  }
  starts.push_back(table.size());
  AppendProducts(blocks, table);
  for (const Records* list : {&tiles.contracting, &tiles.adding}) {
    starts.push_back(table.size());
    table.insert(table.end(), list->begin(), list->end());
  }
  return starts;
}

template <typename T>
std::string_view BytesOf(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

}  // namespace

Tiling Tiling::Of(std::span<const int32_t> fields) {
  Require(fields.size() == 6, "a tiling has six fields");
  auto at = [&](size_t i) { return static_cast<uint32_t>(fields[i]); };
  Tiling tiling{at(0), at(1), at(2), at(3), at(4), at(5)};
  Require(std::min({tiling.rows, tiling.columns, tiling.modes}) > 0 &&
              std::max({tiling.rows, tiling.columns, tiling.terms}) <= kLongestTile &&
              uint64_t{tiling.rows} * tiling.columns <= kLongestTile &&
              tiling.modes <= kMostModes,
          "the tiling is out of range");
  return tiling;
}

std::string LayOutOperand(const Description& description, Tiling tiling) {
  constexpr size_t kHeaderRecords = 4;
  Blocks blocks = description.blocks();
  Records table(kHeaderRecords);
  auto header = AppendSections(blocks, Tiles(blocks, description.order, tiling),
                               tiling.modes, table);
  header.insert(header.end(), {table.size(), blocks.out.covered()});
  return std::string(BytesOf(table))
      .replace(0, BytesOf(header).size(), BytesOf(header));
}

TableLaunch::TableLaunch(const ActiveDevice& device, std::string_view image,
                         const Blocks& blocks, std::span<const int32_t> order,
                         Tiling tiling, uint64_t out_item_bytes) {
  Tiles tiles(blocks, order, tiling);
  Records table;
  auto sections = AppendSections(blocks, tiles, tiling.modes, table);
  if (tiling.terms > 0) {
    workspace_bytes_ =
        tiles.contracting.size() * tiling.rows * tiling.columns * out_item_bytes;
  }

  std::string_view bytes = BytesOf(table);
  table_ = std::make_shared<DeviceCopy>(device, bytes.size());
  Fill(device, table_->address(), bytes.size(), bytes);
  for (uint64_t& section : sections) {
    section = table_->address() + section * sizeof(Record);
  }
  Launch::Grid grid{static_cast<uint32_t>(tiles.contracting.size()),
                    static_cast<uint32_t>(tiles.adding.size()), tiling.threads,
                    tiling.shared_bytes};
  launch_ = std::make_unique<Launch>(device, image, BytesOf(sections), grid, false);
}

void TableLaunch::Run(const ActiveDevice& device, const Memory& memory,
                      cudaStream_t stream) const {
  Require(memory.workspace_bytes >= workspace_bytes_,
          "the workspace is too small for the partial sums");
  launch_->Run(device, memory, stream);
}

}  // namespace jax_cutensor
