#include "libraries.h"

#include <dlfcn.h>

namespace jax_cutensor {
namespace {

constexpr size_t kOldestVersion = 20900;
constexpr char kOtherModelAdvice[] =
    ". The kernel was compiled for another model of GPU, and JAX has reused it here. "
    "Give each model a process of its own with CUDA_VISIBLE_DEVICES, or call "
    "jax.clear_caches() between them";

// Runs before other symbols are looked up, as an old library may lack them.
size_t SupportedVersion(const SharedLibrary& library) {
  size_t version =
      Function<decltype(cutensorGetVersion)>(library, "cutensorGetVersion").unchecked();
  if (version < kOldestVersion || version / 10000 != kOldestVersion / 10000) {
    throw std::runtime_error("found cuTENSOR " + std::to_string(version / 10000) + "." +
                             std::to_string(version / 100 % 100) +
                             ", but need 2.9 or a later 2.x");
  }
  return version;
}

const Cutensor* OpenCutensor(const char* path) {
  try {
    return new Cutensor(path);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(
        std::string(error.what()) +
        ". Run `pip install 'cutensor-cu13>=2.9,<3'` (cutensor-cu12 for CUDA 12)");
  }
}

}  // namespace

void Check(cutensorStatus_t status, const char* function) {
  if (status == CUTENSOR_STATUS_SUCCESS) return;
  std::string message = std::string(function) + " returned " +
                        GetCutensor().GetErrorString.unchecked(status);
  if (status == CUTENSOR_STATUS_NOT_SUPPORTED ||
      status == CUTENSOR_STATUS_INSUFFICIENT_WORKSPACE) {
    throw Refused(message);
  }
  if (status == CUTENSOR_STATUS_ALLOC_FAILED)
    throw OutOfMemory(message + kMemoryAdvice);
  // These hide their cause, which may be the same.
  if (status == CUTENSOR_STATUS_CUDA_ERROR || status == CUTENSOR_STATUS_CUBLAS_ERROR) {
    message += kMemoryAdvice;
  }
  throw std::runtime_error(message);
}

void Check(CUresult status, const char* function) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  GetDriver().GetErrorName.unchecked(status, &name);
  std::string message =
      std::string(function) + " returned " + (name ? name : std::to_string(status));
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message + kMemoryAdvice);
  if (status == CUDA_ERROR_NO_BINARY_FOR_GPU) message += kOtherModelAdvice;
  throw std::runtime_error(message);
}

SharedLibrary::SharedLibrary(const std::string& path)
    : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (!handle_) throw std::runtime_error(dlerror());
}

void* SharedLibrary::Symbol(const char* name) const {
  if (void* symbol = dlsym(handle_, name)) return symbol;
  throw std::runtime_error(std::string("the library has no symbol ") + name);
}

Cutensor::Cutensor(const std::string& path)
    : library(path), version(SupportedVersion(library)) {
  for (std::string name : {"TF32", "3XTF32", "32F", "64F"}) {
    compute_descriptors[name] = *static_cast<const cutensorComputeDescriptor_t*>(
        library.Symbol(("CUTENSOR_COMPUTE_DESC_" + name).c_str()));
  }
}

const Cutensor& GetCutensor(const char* path) {
  static const Cutensor* cutensor = OpenCutensor(path);
  return *cutensor;
}

const Driver& GetDriver(const char* path) {
  static const Driver* driver = new Driver(path);
  return *driver;
}

}  // namespace jax_cutensor
