// A block-sparse pair as products of strided matrices, checked against its buffers.

#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace jax_cutensor {

// Blocks in a buffer of `size` elements. Unless their places are given, they are
// row-major, and lie end to end.
struct BlockList {
  std::span<const int32_t> modes;
  std::span<const int32_t> extents;  // Of each block, mode after mode.
  uint64_t size;
  std::span<const int32_t> strides = {};  // One for each extent.
  std::span<const int32_t> offsets = {};  // Two words for each block, the low first.
};

// The blocks of one tensor, each as a batch of matrices. The rows of an operand are its
// free modes, and its columns the summed ones. The rows of the result are the free
// modes of the first operand, and its columns those of the second.
class BlockMatrices {
 public:
  enum Side { kRows, kColumns, kBatch };
  static constexpr Side kSides[] = {kRows, kColumns, kBatch};

  struct Mode {
    uint32_t extent, stride;
  };

  // A mode is a row if only `with_rows` has it too, and a column if only the other has.
  BlockMatrices(const BlockList& list, const BlockList& with_rows,
                const BlockList& with_columns);

  uint32_t count() const { return static_cast<uint32_t>(offsets_.size()); }
  uint64_t Offset(uint32_t block) const { return offsets_[block]; }
  uint32_t Size(uint32_t block, Side side) const;

  // How many of the buffer's first elements the blocks are sure to cover.
  uint64_t covered() const { return covered_; }

  // In the order in which a side's index runs through them, from the fastest.
  std::span<const Mode> Modes(uint32_t block, Side side) const {
    return std::span(modes_).subspan(block * starts_[3] + starts_[side],
                                     starts_[side + 1] - starts_[side]);
  }

 private:
  std::array<size_t, 4> starts_ = {};
  std::vector<Mode> modes_;
  std::vector<uint64_t> offsets_;
  uint64_t covered_ = 0;
};

// Whatever walks these stays inside the buffers.
struct Blocks {
  struct Product {
    uint32_t lhs, rhs;
    bool is_negated;
  };

  // `triples` has a block of each tensor for each product, which is negated if the bits
  // of the last are inverted. It throws if they disagree.
  Blocks(const BlockList& lhs_list, const BlockList& rhs_list,
         const BlockList& out_list, std::span<const int32_t> triples);

  BlockMatrices lhs, rhs, out;
  std::vector<Product> products;  // By the block of the result, and else as given.
  std::vector<uint32_t> starts;   // Of each such block's products, and then their end.
};

// The lists of a table that is an operand. docs/architecture.md has its format.
struct Description {
  // It throws if the lists do not fit in `words`. `sizes` are those of the buffers.
  Description(std::span<const int32_t> words, std::array<uint64_t, 3> sizes);

  Blocks blocks() const { return {tensors[0], tensors[1], tensors[2], products}; }

  std::array<BlockList, 3> tensors;
  std::span<const int32_t> products, order;
};

inline uint32_t CeilDiv(uint32_t count, uint32_t size) {
  return count / size + (count % size != 0);
}

}  // namespace jax_cutensor
