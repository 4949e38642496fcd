#include "blocks.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <tuple>

#include "require.h"

namespace jax_cutensor {

BlockMatrices::BlockMatrices(const BlockList& list, const BlockList& with_rows,
                             const BlockList& with_columns) {
  size_t rank = list.modes.size();
  Require(rank > 0 && list.extents.size() % rank == 0, "a block lacks extents");
  Require(list.extents.size() < INT32_MAX / 2, "there are too many blocks");
  RequireDistinct({list.modes.begin(), list.modes.end()});

  auto side_of = [&](size_t axis) {
    bool is_row = std::ranges::count(with_rows.modes, list.modes[axis]) > 0;
    bool is_column = std::ranges::count(with_columns.modes, list.modes[axis]) > 0;
    Require(is_row || is_column, "a mode is in only one tensor");
    return is_row && is_column ? kBatch : is_row ? kRows : kColumns;
  };
  // The modes' numbers order a side, so that two tensors agree on its index.
  std::vector<size_t> axes;
  for (Side side : kSides) {
    for (size_t axis = 0; axis < rank; ++axis) {
      if (side_of(axis) == side) axes.push_back(axis);
    }
    std::ranges::sort(std::span(axes).subspan(starts_[side]), std::greater(),
                      [&](size_t axis) { return list.modes[axis]; });
    starts_[side + 1] = axes.size();
  }

  bool is_placed = !list.strides.empty();
  Require(!is_placed || (list.strides.size() == list.extents.size() &&
                         list.offsets.size() == list.extents.size() / rank * 2),
          "a block lacks its place");
  std::vector<Mode> own(rank);
  modes_.reserve(list.extents.size());
  for (size_t start = 0; start < list.extents.size(); start += rank) {
    int64_t size = 1, reach = 0;
    for (size_t axis = rank; axis-- > 0;) {
      int64_t extent = list.extents[start + axis];
      int64_t stride = is_placed ? list.strides[start + axis] : size;
      own[axis] = {static_cast<uint32_t>(extent), static_cast<uint32_t>(stride)};
      size *= extent, reach += (extent - 1) * stride;
      Require(size > 0 && stride >= 0 && std::max(size, reach) <= INT32_MAX,
              "a block is empty or too large");
    }
    uint64_t offset = covered_;
    if (is_placed) {
      std::memcpy(&offset, &list.offsets[2 * offsets_.size()], sizeof(offset));
    } else {
      covered_ += static_cast<uint64_t>(size);
    }
    Require(offset < list.size && static_cast<uint64_t>(reach) < list.size - offset,
            "the blocks do not add up to the buffers' sizes");
    for (size_t axis : axes) modes_.push_back(own[axis]);
    offsets_.push_back(offset);
  }
}

uint32_t BlockMatrices::Size(uint32_t block, Side side) const {
  uint32_t size = 1;
  for (Mode mode : Modes(block, side)) size *= mode.extent;
  return size;
}

Blocks::Blocks(const BlockList& lhs_list, const BlockList& rhs_list,
               const BlockList& out_list, std::span<const int32_t> triples)
    : lhs(lhs_list, out_list, rhs_list),
      rhs(rhs_list, out_list, lhs_list),
      out(out_list, lhs_list, rhs_list),
      products(triples.size() / 3),
      starts(out.count() + 1) {
  using enum BlockMatrices::Side;
  Require(triples.size() % 3 == 0, "a product lacks a block");
  Require(products.size() <= INT32_MAX, "there are too many products");
  auto triple = [&](size_t product) {
    auto at = [&](size_t i) { return static_cast<uint32_t>(triples[3 * product + i]); };
    bool is_negated = triples[3 * product + 2] < 0;
    return std::tuple{at(0), at(1), is_negated ? ~at(2) : at(2), is_negated};
  };
  auto agree = [](auto one, auto other) {
    auto extent = &BlockMatrices::Mode::extent;
    return std::ranges::equal(one, other, {}, extent, extent);
  };
  for (size_t product = 0; product < products.size(); ++product) {
    auto [a, b, c, is_negated] = triple(product);
    Require(a < lhs.count() && b < rhs.count() && c < out.count(),
            "a product's block is out of range");
    Require(agree(lhs.Modes(a, kRows), out.Modes(c, kRows)) &&
                agree(rhs.Modes(b, kRows), out.Modes(c, kColumns)) &&
                agree(lhs.Modes(a, kColumns), rhs.Modes(b, kColumns)) &&
                agree(lhs.Modes(a, kBatch), out.Modes(c, kBatch)) &&
                agree(rhs.Modes(b, kBatch), out.Modes(c, kBatch)),
            "a product's blocks differ in their extents");
    ++starts[c + 1];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<uint32_t> next = starts;
  for (size_t product = 0; product < products.size(); ++product) {
    auto [a, b, c, is_negated] = triple(product);
    products[next[c]++] = {a, b, is_negated};
  }
}

Description::Description(std::span<const int32_t> words,
                         std::array<uint64_t, 3> sizes) {
  auto next_list = [&] {
    Require(!words.empty() && static_cast<uint32_t>(words[0]) < words.size(),
            "a list runs past the table's end");
    auto list = words.subspan(1, static_cast<uint32_t>(words[0]));
    words = words.subspan(1 + list.size());
    return list;
  };
  for (size_t role = 0; role < 3; ++role) {
    tensors[role] = {next_list(), next_list(), sizes[role], next_list(), next_list()};
  }
  products = next_list();
  order = next_list();
}

}  // namespace jax_cutensor
