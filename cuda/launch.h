// Loads and launches the kernels that Python compiled from kernels/.

#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "device.h"
#include "work.h"

namespace jax_cutensor {

class Module;

class Launch : public Work {
 public:
  struct Grid {
    uint32_t blocks;
    uint32_t adding_blocks;  // For the kernel that adds partial sums, if there are any.
    uint32_t threads;
    uint32_t shared_bytes;
  };

  // `image` is a cubin or PTX, and `geometry` the bytes of its kernels' fifth argument.
  Launch(const ActiveDevice& device, std::string_view image, std::string_view geometry,
         Grid grid, bool swap_operands, const char* kernel = "contract");

  void Run(const ActiveDevice& device, const Memory& memory,
           cudaStream_t stream) const override;

 private:
  std::shared_ptr<const Module> module_;
  CUfunction kernel_, add_partials_ = nullptr;
  std::string geometry_;
  Grid grid_;
  bool swap_operands_;
};

// Kernels that run in turn, and read their work from a table that is an operand. The
// host never sees the table, so the kernels check it against the buffers' sizes.
class OperandLaunch : public Work {
 public:
  struct Kernel {
    std::string name;
    uint32_t blocks_per_processor, shared_bytes;
  };

  // What kernels/operands.cuh declares, after the table's address.
  struct Bytes {
    uint64_t table, lhs, rhs, out, workspace;
  };

  OperandLaunch(const ActiveDevice& device, std::string_view image,
                const std::vector<Kernel>& kernels, uint32_t threads, Bytes bytes);

  void Run(const ActiveDevice& device, const Memory& memory,
           cudaStream_t stream) const override;

 private:
  std::shared_ptr<const Module> module_;
  std::vector<std::pair<CUfunction, Kernel>> kernels_;
  uint32_t processors_, threads_;
  Bytes bytes_;
};

}  // namespace jax_cutensor
