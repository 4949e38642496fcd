// Lays out a block-sparse pair as kernels/table.cuh declares it, and launches over it.

#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "blocks.h"
#include "launch.h"
#include "work.h"

namespace jax_cutensor {

// What a kernel was compiled for.
struct Tiling {
  uint32_t rows, columns;
  uint32_t terms;  // The most of one tile, or 0 if each tile takes its whole sum.
  uint32_t modes;  // The most of one side.
  uint32_t threads, shared_bytes;

  static Tiling Of(std::span<const int32_t> fields);
};

// The bytes of a table that is to be an operand, as kernels/operand_table.cuh reads it.
std::string LayOutOperand(const Description& description, Tiling tiling);

class DeviceCopy;

class TableLaunch : public Work {
 public:
  // `order` is that in which the result's blocks are started. It uploads the table.
  TableLaunch(const ActiveDevice& device, std::string_view image, const Blocks& blocks,
              std::span<const int32_t> order, Tiling tiling, uint64_t out_item_bytes);

  void Run(const ActiveDevice& device, const Memory& memory,
           cudaStream_t stream) const override;

 private:
  std::shared_ptr<const DeviceCopy> table_;
  std::unique_ptr<const Launch> launch_;
  uint64_t workspace_bytes_ = 0;
};

}  // namespace jax_cutensor
