#include "launch.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "cache.h"
#include "require.h"

namespace jax_cutensor {

// One image's code on one device.
class Module {
 public:
  Module(const ActiveDevice& device, const std::string& image)
      : ordinal_(device.ordinal()) {
    GetDriver().LoadModule(&module_, image.c_str());
  }

  ~Module() {
    std::optional<ActiveDevice> device;
    WarnOnFailure([&] { device.emplace(ordinal_); });
    WarnOnFailure([&] { GetDriver().UnloadModule(module_); });
  }

  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  CUfunction Kernel(const char* name) const {
    CUfunction kernel;
    GetDriver().GetFunction(&kernel, module_, name);
    return kernel;
  }

 private:
  int ordinal_;
  CUmodule module_;
};

namespace {

constexpr size_t kLargestArgument = 4096;

// What kernels/addition.cuh declares. Exported programs read it, so it cannot change.
struct Addition {
  explicit Addition(const Addend& addend)
      : data(addend.data), wide{addend.alpha.real(), addend.alpha.imag(), addend.beta} {
    for (int i = 0; i < 3; ++i) narrow[i] = static_cast<float>(wide[i]);
  }

  const void* data;
  double wide[3];
  float narrow[3];
};

static_assert(sizeof(Addition) == 48);

std::shared_ptr<const Module> CachedModule(const ActiveDevice& device,
                                           const std::string& image) {
  static auto* cache = new Cache<std::pair<int, std::string>, Module>;
  return cache->Get({device.ordinal(), image}, device, image);
}

// Launches of many sizes share the kernel, so it gets the device's limit, not theirs.
void AllowAllSharedMemory(const ActiveDevice& device, CUfunction kernel) {
  int declared;
  GetDriver().GetFunctionAttribute(&declared, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                                   kernel);
  GetDriver().SetFunctionAttribute(
      kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
      device.Attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) -
          declared);
}

}  // namespace

Launch::Launch(const ActiveDevice& device, std::string_view image,
               std::string_view geometry, Grid grid, bool swap_operands,
               const char* kernel)
    : module_(CachedModule(device, std::string(image))),
      kernel_(module_->Kernel(kernel)),
      geometry_(geometry),
      grid_(grid),
      swap_operands_(swap_operands) {
  // The driver reads as many bytes as the kernel declares.
  geometry_.resize(kLargestArgument);
  AllowAllSharedMemory(device, kernel_);
  if (grid.adding_blocks > 0) add_partials_ = module_->Kernel("add_partials");
}

void Launch::Run(const ActiveDevice&, const Memory& memory, cudaStream_t stream) const {
  auto [a, b, out, partials, unused, addend, no_table] = memory;
  if (swap_operands_) std::swap(a, b);
  RequireAligned(a), RequireAligned(b), RequireAligned(out),
      RequireAligned(addend.data);
  if (add_partials_) RequireAligned(partials);

  // The driver reads the last only for a kernel that declares it.
  Addition addition(addend);
  void* arguments[] = {
      &a, &b, &out, &partials, const_cast<char*>(geometry_.data()), &addition};
  auto enqueue = [&](CUfunction kernel, uint32_t blocks, uint32_t shared_bytes) {
    GetDriver().LaunchKernel(kernel, blocks, 1, 1, grid_.threads, 1, 1, shared_bytes,
                             stream, arguments, /*extra=*/nullptr);
  };
  enqueue(kernel_, grid_.blocks, grid_.shared_bytes);
  if (add_partials_) enqueue(add_partials_, grid_.adding_blocks, 0);
}

OperandLaunch::OperandLaunch(const ActiveDevice& device, std::string_view image,
                             const std::vector<Kernel>& kernels, uint32_t threads,
                             Bytes bytes)
    : module_(CachedModule(device, std::string(image))),
      processors_(static_cast<uint32_t>(
          device.Attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT))),
      threads_(threads),
      bytes_(bytes) {
  constexpr uint64_t kHeaderBytes = 64;
  Require(std::min(bytes.table, bytes.workspace) >= kHeaderBytes,
          "the table or the workspace is too small for its header");
  for (const Kernel& kernel : kernels) {
    kernels_.emplace_back(module_->Kernel(kernel.name.c_str()), kernel);
    AllowAllSharedMemory(device, kernels_.back().first);
  }
}

void OperandLaunch::Run(const ActiveDevice&, const Memory& memory,
                        cudaStream_t stream) const {
  auto [a, b, out, workspace, unused, no_addend, table] = memory;
  RequireAligned(a), RequireAligned(b), RequireAligned(out);
  RequireAligned(workspace), RequireAligned(table);
  struct {
    const void* table;
    Bytes bytes;
  } operands{table, bytes_};
  void* arguments[] = {&a, &b, &out, &workspace, &operands};
  for (const auto& [function, kernel] : kernels_) {
    GetDriver().LaunchKernel(function, kernel.blocks_per_processor * processors_, 1, 1,
                             threads_, 1, 1, kernel.shared_bytes, stream, arguments,
                             /*extra=*/nullptr);
  }
}

}  // namespace jax_cutensor
