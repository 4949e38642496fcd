// The part of cuBLASLt's interface that multiplies matrices. It is declared here
// because its header comes only in a wheel of 400 MB. The tests of emulation check
// the numbers against that header.

#pragma once

#include <library_types.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "libraries.h"

namespace jax_cutensor {

enum class CublasStatus : int32_t {
  kSuccess = 0,
  kAllocFailed = 3,
  kNotSupported = 15
};

void Check(CublasStatus status, const char* function);

struct Cublas {
  using Status = CublasStatus;
  using Object = void*;  // A handle or a descriptor.

  static constexpr int32_t kFloat32 = 68, kFloat64 = 70, kPedantic = 71;
  static constexpr int32_t kEmulatedFixedPoint = 79;
  static constexpr int32_t kTransposeA = 3, kTransposeB = 4, kEmulation = 38;
  static constexpr int32_t kStrategy = 0, kEager = 2;
  static constexpr int32_t kMantissaControl = 2, kDynamic = 0;
  static constexpr int32_t kMostWorkspace = 1, kAlignmentA = 5, kAlignmentD = 8;
  static constexpr int32_t kBatchCount = 5, kBatchStride = 6, kEmulates = 22;

  struct Algorithm {
    uint64_t opaque[8];
  };

  struct Suggestion {
    Algorithm algorithm;
    size_t workspace_bytes;
    int32_t unused[6];
  };

  using Setter = Function<Status(Object, int32_t, const void*, size_t)>;
  using Destroyer = Function<Status(Object)>;

  explicit Cublas(const std::string& path) : library(path) {}

  SharedLibrary library;

  Function<size_t()> GetVersion{library, "cublasLtGetVersion"};
  Function<const char*(Status)> GetStatusName{library, "cublasLtGetStatusName"};
  Function<Status(Object*)> Create{library, "cublasLtCreate"};

  Function<Status(Object*, int32_t compute, cudaDataType_t scalar)> CreateOperation{
      library, "cublasLtMatmulDescCreate"};
  Setter SetOperation{library, "cublasLtMatmulDescSetAttribute"};
  Destroyer DestroyOperation{library, "cublasLtMatmulDescDestroy"};

  Function<Status(Object*, cudaDataType_t, uint64_t rows, uint64_t columns,
                  int64_t stride)>
      CreateLayout{library, "cublasLtMatrixLayoutCreate"};
  Setter SetLayout{library, "cublasLtMatrixLayoutSetAttribute"};
  Destroyer DestroyLayout{library, "cublasLtMatrixLayoutDestroy"};

  Function<Status(Object*)> CreatePreference{library, "cublasLtMatmulPreferenceCreate"};
  Setter SetPreference{library, "cublasLtMatmulPreferenceSetAttribute"};
  Destroyer DestroyPreference{library, "cublasLtMatmulPreferenceDestroy"};

  Function<Status(Object handle, Object operation, Object a, Object b, Object c,
                  Object d, Object preference, int wanted, Suggestion*, int* found)>
      Suggest{library, "cublasLtMatmulAlgoGetHeuristic"};
  Function<Status(const Algorithm*, int32_t, void*, size_t, size_t* written)>
      GetCapability{library, "cublasLtMatmulAlgoCapGetAttribute"};
  Function<Status(Object handle, Object operation, const void* alpha, const void* a,
                  Object, const void* b, Object, const void* beta, const void* c,
                  Object, void* d, Object, const Algorithm*, void* workspace, size_t,
                  cudaStream_t)>
      Multiply{library, "cublasLtMatmul"};
};

// Older versions lack these, so they are looked up only for an emulated product.
struct Emulation {
  const SharedLibrary& library;

  Function<CublasStatus(Cublas::Object*)> Create{library,
                                                 "cublasLtEmulationDescCreate"};
  Cublas::Setter Set{library, "cublasLtEmulationDescSetAttribute"};
  Cublas::Destroyer Destroy{library, "cublasLtEmulationDescDestroy"};
};

const Emulation& GetEmulation();

// The first call that succeeds decides which file is open; later paths are ignored.
const Cublas& GetCublas(const char* path = "libcublasLt.so.13");

}  // namespace jax_cutensor
