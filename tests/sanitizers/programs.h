// One small matrix product, as each of the GPU's custom calls.

#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "call_site.h"
#include "tables.h"

namespace sanitizers {

inline constexpr double kProduct[] = {4, 5, 10, 11};
inline constexpr uint64_t kWorkspaceWords = 320;

inline Buffers NewBuffers() {
  return {{{1, 2, 3}, {1, 2, 3, 4, 5, 6}},
          {{1, 3, 2}, {1, 0, 0, 1, 1, 1}},
          {{1, 2, 2}, std::vector<double>(4)},
          {{kWorkspaceWords}, std::vector<double>(kWorkspaceWords)}};
}

// Programs of different `key` share nothing in the shim's caches.
using Program = std::unique_ptr<CallSite>(int32_t key);

inline std::unique_ptr<CallSite> Dense(int32_t key) {
  auto site = std::make_unique<CallSite>(jax_cutensor::CutensorStages());
  site->SetArray<int32_t>("lhs_modes", {-1, 0, 2 + key});
  site->SetArray<int32_t>("rhs_modes", {-1, 2 + key, 1});
  site->SetArray<int32_t>("out_modes", {-1, 0, 1});
  site->SetScalar("conjugate_lhs", false);
  site->SetScalar("conjugate_rhs", false);
  site->SetString("compute", "64F");
  site->SetString("algorithm", "default");
  site->SetScalar<int64_t>("kernel_rank", key % 4);  // The stand-in refuses the last.
  site->SetScalar<int64_t>("workspace_limit", 1000);
  return site;
}

// The sections are such that the blocks lie as the dense matrices do.
inline std::unique_ptr<CallSite> BlockSparse(int32_t key) {
  auto site = std::make_unique<CallSite>(jax_cutensor::SparseStages());
  site->SetArray<int32_t>("lhs_modes", {0, 2 + key});
  site->SetArray<int32_t>("rhs_modes", {2 + key, 1});
  site->SetArray<int32_t>("out_modes", {0, 1});
  site->SetScalar("reproducible", key % 2 == 0);
  site->SetArray<int32_t>("lhs_section_counts", {2, 2});
  site->SetArray<int64_t>("lhs_extents", {1, 1, 2, 1});
  site->SetArray<int32_t>("lhs_coordinates", {0, 0, 0, 1, 1, 0, 1, 1});
  site->SetArray<int32_t>("rhs_section_counts", {2, 1});
  site->SetArray<int64_t>("rhs_extents", {2, 1, 2});
  site->SetArray<int32_t>("rhs_coordinates", {0, 0, 1, 0});
  site->SetArray<int32_t>("out_section_counts", {2, 1});
  site->SetArray<int64_t>("out_extents", {1, 1, 2});
  site->SetArray<int32_t>("out_coordinates", {0, 0, 1, 0});
  return site;
}

template <auto kStages>
std::unique_ptr<CallSite> Product(int32_t) {
  auto site = std::make_unique<CallSite>(kStages());
  site->SetString("lhs_operation", "N");
  site->SetString("rhs_operation", "N");
  return site;
}

constexpr auto Emulated = Product<jax_cutensor::EmulatedStages>;
constexpr auto Native = Product<jax_cutensor::ProductStages>;

// The part of a geometry that says: a result of four elements, made by one block.
struct SimpleGeometry {
  uint64_t out_size = 4;
  uint32_t groups = 1, units = 1, chunks = 1;
  char rest[3564] = {};
};

inline std::unique_ptr<CallSite> Kernel(int32_t key) {
  auto site = std::make_unique<CallSite>(jax_cutensor::KernelStages());
  SimpleGeometry geometry;
  // The stand-in reads an image as a path. An empty one is this program.
  site->SetString("image", '\0' + std::to_string(key));
  site->SetString("geometry", {reinterpret_cast<char*>(&geometry), sizeof(geometry)});
  site->SetArray<uint64_t>("sizes", {48, 48, 32, 8 * kWorkspaceWords});
  site->SetScalar("swap_operands", false);
  site->SetScalar<uint32_t>("blocks", 1);
  site->SetScalar<uint32_t>("adding_blocks", 1);
  site->SetScalar<uint32_t>("threads", 32);
  site->SetScalar<uint32_t>("shared_bytes", 16);
  return site;
}

// The part of a direct kernel's geometry that says: a sum of three terms in two chunks.
struct DirectGeometry {
  uint32_t fibres = 3, chunks = 2, mode_count = 1;
  uint32_t extent = 3, reciprocal = 0, shift = 0, strides[3] = {8, 16, 0};
  uint32_t rest[258] = {};
};

inline std::unique_ptr<CallSite> DirectKernel(int32_t key) {
  auto site = Kernel(key);
  DirectGeometry geometry;
  site->SetString("geometry", {reinterpret_cast<char*>(&geometry), sizeof(geometry)});
  site->SetScalar<uint32_t>("blocks", 2);
  site->SetScalar<uint32_t>("adding_blocks", 4);
  return site;
}

// The second product is negated, and the third cancels it.
inline Lists ListsOfProduct() {
  return {
      .tensors = {{{{0, 2}, {1, 3, 1, 3}}, {{2, 1}, {3, 2}}, {{0, 1}, {1, 2, 1, 2}}}},
      .products = {0, 0, 0, 0, 0, ~1, 0, 0, 1, 1, 0, 1},
      .order = {1, 0}};
}

inline std::unique_ptr<CallSite> TableKernel(int32_t key) {
  return WithAttributes(ListsOfProduct(), key);
}

inline std::unique_ptr<CallSite> OperandKernel(int32_t key) {
  static const auto& table =
      *new Words(LayOut(ListsOfProduct(), {6, 6, 4}, kOperators));
  return WithOperand(table, kOperators, key);
}

// These replace the real dense kernels, whose fibres the sanitizers cannot follow.
extern "C" [[gnu::used]] inline void launch_contract(uint32_t blocks, uint32_t,
                                                     uint32_t, void** arguments) {
  auto buffer = [&](int index) { return *static_cast<double**>(arguments[index]); };
  // The driver reads the whole of either geometry. Only the direct one has two blocks.
  SimpleGeometry geometry;
  DirectGeometry direct;
  if (blocks == 1) {
    std::memcpy(&geometry, arguments[4], sizeof(geometry));
  } else {
    std::memcpy(&direct, arguments[4], sizeof(direct));
  }
  for (uint64_t i = 0; i < geometry.out_size; ++i) {
    buffer(3)[i] = 0;
    for (int k = 0; k < 3; ++k) {
      buffer(3)[i] += buffer(0)[i / 2 * 3 + k] * buffer(1)[k * 2 + i % 2];
    }
  }
}

extern "C" [[gnu::used]] inline void launch_add_partials(uint32_t, uint32_t, uint32_t,
                                                         void** arguments) {
  auto buffer = [&](int index) { return *static_cast<double**>(arguments[index]); };
  struct {
    const double* addend;
    double alpha, imaginary, beta;
    float narrow[3];
  } addition;
  std::memcpy(&addition, arguments[5], sizeof(addition));
  for (int i = 0; i < 4; ++i) {
    double term = addition.addend ? addition.beta * addition.addend[i] : 0;
    buffer(2)[i] = addition.alpha * buffer(3)[i] + term;
  }
}

}  // namespace sanitizers
