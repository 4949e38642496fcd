// A block-sparse pair with a batch, two modes on one side, a negated product and a
// block that no product reaches. Its numbers are small integers, so every sum is exact.

#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "tables.h"

namespace sanitizers {

inline Buffer Filled(uint64_t size, double value) {
  return {{static_cast<int64_t>(size)}, std::vector<double>(size, value)};
}

class BlockPair {
 public:
  // Placed blocks are column-major, and have a gap before each.
  BlockPair(int32_t rows, int32_t columns, int32_t terms, bool is_placed)
      : is_placed_(is_placed) {
    Add(0, {0, 1, 2, 4}, {{2, 2, rows, terms}, {2, 2, rows, 1}, {2, 2, 1, terms}});
    Add(1, {0, 4, 3}, {{2, terms, columns}, {2, 1, columns}});
    Add(2, {0, 1, 2, 3}, {{2, 2, 1, 2}, {2, 2, 1, columns}, {2, 2, rows, columns}});
    lists.products = {0, 0, 2, 2, 0, 1, 1, 1, ~2};
    lists.order = {2, 0, 1};
  }

  // The result starts with a value that no sum has.
  Buffers NewBuffers(uint64_t workspace = 8) const {
    Buffers buffers{Filled(sizes[0], 0), Filled(sizes[1], 0), Filled(sizes[2], 0.5),
                    Filled(workspace, 0)};
    for (uint64_t i = 0; i < sizes[0]; ++i) buffers.lhs.values[i] = i % 7 - 3.0;
    for (uint64_t i = 0; i < sizes[1]; ++i) buffers.rhs.values[i] = i % 11 - 5.0;
    return buffers;
  }

  std::vector<double> Product() const {
    Buffers buffers = NewBuffers();
    std::vector<double> out(sizes[2]);
    for (size_t i = 0; i < lists.products.size(); i += 3) {
      int32_t last = lists.products[i + 2];
      const Block &a = blocks_[0][lists.products[i]],
                  &b = blocks_[1][lists.products[i + 1]],
                  &c = blocks_[2][last < 0 ? ~last : last];
      for (int n = 0; n < 4 * c.extents[2] * c.extents[3]; ++n) {
        int index[] = {n % 2, n / 2 % 2, n / 4 % c.extents[2], n / 4 / c.extents[2], 0};
        const double *x = &buffers.lhs.values[a.At(index)],
                     *y = &buffers.rhs.values[b.At(index)];
        double sum = 0;
        for (int k = 0; k < a.extents[4]; ++k)
          sum += x[k * a.strides[4]] * y[k * b.strides[4]];
        out[c.At(index)] += last < 0 ? -sum : sum;
      }
    }
    return out;
  }

  Lists lists;
  std::array<uint64_t, 3> sizes = {};

 private:
  struct Block {
    int At(const int* index) const {
      int place = offset;
      for (int mode = 0; mode < 5; ++mode) place += index[mode] * strides[mode];
      return place;
    }

    int offset, extents[5], strides[5];  // By the mode's number.
  };

  void Add(int role, const Words& modes, const std::vector<Words>& shapes) {
    Lists::Tensor& tensor = lists.tensors[role];
    tensor.modes = modes;
    for (const Words& shape : shapes) {
      Block block{static_cast<int>(sizes[role]) + is_placed_};
      int size = 1;
      for (size_t i = 0; i < modes.size(); ++i) {
        size_t axis = is_placed_ ? i : modes.size() - 1 - i;
        block.extents[modes[axis]] = shape[axis], block.strides[modes[axis]] = size;
        size *= shape[axis];
      }
      sizes[role] = block.offset + size;
      blocks_[role].push_back(block);
      tensor.extents.insert(tensor.extents.end(), shape.begin(), shape.end());
      if (!is_placed_) continue;
      for (int32_t mode : modes) tensor.strides.push_back(block.strides[mode]);
      tensor.offsets.insert(tensor.offsets.end(), {block.offset, 0});
    }
  }

  bool is_placed_;
  std::vector<Block> blocks_[3];
};

}  // namespace sanitizers
