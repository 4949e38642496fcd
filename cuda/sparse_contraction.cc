#include "sparse_contraction.h"

#include <algorithm>
#include <map>
#include <span>
#include <string>

#include "require.h"

namespace jax_cutensor {
namespace {

// The extents of each axis.
std::vector<std::span<const int64_t>> Sections(const SparseTensor& tensor) {
  Require(!tensor.modes.empty() && tensor.section_counts.size() == tensor.modes.size(),
          "a block-sparse tensor needs modes, and a count of sections for each");
  Require(std::ranges::all_of(tensor.extents, [](int64_t n) { return n > 0; }),
          "a section's extent is not positive");
  std::vector<std::span<const int64_t>> sections;
  std::span rest(tensor.extents);
  for (int32_t count : tensor.section_counts) {
    auto size = static_cast<size_t>(count);
    Require(count > 0 && size <= rest.size(), "there are too few extents");
    sections.push_back(rest.first(size));
    rest = rest.subspan(size);
  }
  Require(rest.empty(), "there are too many extents");
  return sections;
}

}  // namespace

std::vector<int64_t> SparseTensor::Offsets() const {
  auto sections = Sections(*this);
  Require(coordinates.size() % modes.size() == 0, "a block lacks coordinates");
  std::vector<int64_t> offsets = {0};
  std::span<const int32_t> previous;
  for (size_t start = 0; start < coordinates.size(); start += modes.size()) {
    auto block = std::span(coordinates).subspan(start, modes.size());
    Require(std::ranges::lexicographical_compare(previous, block),
            "the blocks are not in order");
    int64_t size = 1, end = 0;
    bool overflows = false;
    for (size_t axis = 0; axis < modes.size(); ++axis) {
      auto section = static_cast<size_t>(block[axis]);
      Require(section < sections[axis].size(), "a coordinate is out of range");
      overflows |= __builtin_mul_overflow(size, sections[axis][section], &size);
    }
    overflows |= __builtin_add_overflow(offsets.back(), size, &end);
    Require(!overflows, "the blocks are too large");
    offsets.push_back(end);
    previous = block;
  }
  return offsets;
}

void SparseContraction::Validate() const {
  std::map<int32_t, std::span<const int64_t>> known;
  for (const SparseTensor* tensor : {&lhs, &rhs, &out}) {
    RequireDistinct(tensor->modes);
    auto sections = Sections(*tensor);
    for (size_t axis = 0; axis < sections.size(); ++axis) {
      auto [found, is_new] = known.emplace(tensor->modes[axis], sections[axis]);
      std::string mode = "mode " + std::to_string(found->first);
      Require(std::ranges::equal(found->second, sections[axis]),
              mode + " has different sections in two places");
      Require(!is_new || tensor != &out, mode + " is in the result but in no operand");
    }
  }
}

}  // namespace jax_cutensor
