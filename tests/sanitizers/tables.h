// Hands a table of blocks to a call, in each of the forms that the shim takes.

#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "call_site.h"
#include "table.h"

namespace sanitizers {

using Words = std::vector<int32_t>;

struct Lists {
  struct Tensor {
    Words modes, extents, strides, offsets;
  };

  // This is the layout of `Table.words` in jax_cutensor/sparse/_blocks/tables.py.
  Words Joined() const {
    Words words;
    auto append = [&](const Words& list) {
      words.push_back(static_cast<int32_t>(list.size()));
      words.insert(words.end(), list.begin(), list.end());
    };
    for (const auto& [modes, extents, strides, offsets] : tensors) {
      append(modes), append(extents), append(strides), append(offsets);
    }
    append(products), append(order);
    return words;
  }

  std::array<Tensor, 3> tensors;
  Words products, order;
};

// One of the libraries that CMakeLists.txt builds from image.cc.
struct Image {
  // The stand-in reads a path up to its null, and the shim's cache reads on.
  std::string Bytes(int32_t key) const {
    return IMAGE_PREFIX + std::string(name) + ".so" + '\0' + std::to_string(key);
  }

  const char *name, *kernels;
  jax_cutensor::Tiling tiling;
};

inline constexpr Image kAttributes{"attributes", "contract", {4, 2, 0, 2, 2, 0}};
inline constexpr Image kOperators{"operators", "clear check contract",
                                  kAttributes.tiling};
inline constexpr Image kSums{
    "sums", "clear check contract add_partials", {4, 2, 2, 2, 8, 0}};
inline constexpr Image kProducts{
    "products", "clear check contract", {16, 8, 0, 2, 32, 7680}};
inline constexpr Image kSectors{"sectors", "clear begin rotate finish", {.threads = 1}};

inline Words LayOut(const Lists& lists, std::array<uint64_t, 3> sizes,
                    const Image& image) {
  std::string bytes =
      jax_cutensor::LayOutOperand({lists.Joined(), sizes}, image.tiling);
  Words words(bytes.size() / sizeof(int32_t));
  std::memcpy(words.data(), bytes.data(), bytes.size());
  return words;
}

inline std::unique_ptr<CallSite> WithAttributes(const Lists& lists, int32_t key = 0) {
  auto site = std::make_unique<CallSite>(jax_cutensor::TableStages());
  site->SetScalar<int64_t>("version", 3);
  site->SetString("image", kAttributes.Bytes(key));
  site->SetString("types", "float64 float64 float64");
  const auto* tensor = lists.tensors.data();
  for (std::string role : {"lhs", "rhs", "out"}) {
    site->SetArray(role + "_modes", tensor->modes);
    site->SetArray(role + "_extents", tensor++->extents);
  }
  site->SetArray("products", lists.products);
  site->SetArray("order", lists.order);
  auto tiling = std::bit_cast<std::array<int32_t, 6>>(kAttributes.tiling);
  site->SetArray("tiling", Words(tiling.begin(), tiling.end()));
  return site;
}

inline std::unique_ptr<CallSite> WithOperand(const Words& table, const Image& image,
                                             int32_t key = 0) {
  auto site = std::make_unique<CallSite>(jax_cutensor::OperandStages());
  site->SetTable(table);
  site->SetString("image", image.Bytes(key));
  site->SetString("types", "float64 float64 float64");
  site->SetString("kernels", image.kernels);
  auto shared = static_cast<int32_t>(image.tiling.shared_bytes);
  site->SetArray("grids", Words{1, 0, 1, 0, 1, shared, 1, 0});
  site->SetScalar<int64_t>("threads", image.tiling.threads);
  return site;
}

inline std::unique_ptr<CallSite> OnHost(const Words& table, ThreadPool& pool) {
  auto site = std::make_unique<CallSite>(pool);
  site->SetTable(table);
  return site;
}

}  // namespace sanitizers
