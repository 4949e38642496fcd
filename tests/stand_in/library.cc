// A slow imitation of cuTENSOR and the CUDA driver on the host, about as strict as
// they are. It declares the C interface for itself, so tests need no NVIDIA headers.

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <complex>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

enum Status { kOk = 0, kInvalid = 7, kInternal = 14, kUnsupported = 15, kNoRoom = 19 };
enum Type { kF32 = 0, kF64 = 1, kF16 = 2, kC64 = 4, kC128 = 5, kBF16 = 14 };
constexpr int kConjugate = 9, kDefaultAlgorithm = -1, kKernelRankAttribute = 4;
constexpr int kReproducibleAttribute = 14;
constexpr uint64_t kSuggestedWorkspace = 4096, kWantedWorkspace = 1000;

using Value = std::complex<double>;

std::atomic<int64_t> live_objects, live_plans, plans_made, contractions_run;
std::atomic<int64_t> modules_loaded, kernels_run, reproducible_runs;
std::atomic<bool> refuse_mixed_widths;
std::mutex failure_mutex;
std::string failing_function;
thread_local std::vector<int> active_devices;

// Events read a clock that only contractions advance, so timings are exact.
std::atomic<int> fastest_kernel_rank;
std::atomic<float> launch_ms = 1;
thread_local float clock_ms;

bool ShouldFail(const char* function) {
  std::lock_guard lock(failure_mutex);
  if (failing_function != function) return false;
  failing_function.clear();
  return true;
}

template <std::atomic<int64_t>& count>
struct Counted {
  Counted() { ++count; }
  Counted(const Counted&) { ++count; }
  ~Counted() { --count; }
};

struct Tensor {
  std::vector<int64_t> extents;
  int type;
  std::vector<int32_t> modes = {};
  bool conjugate = false;
  // If it is block-sparse, each block's coordinates and extents.
  std::vector<std::pair<std::vector<int32_t>, std::vector<int64_t>>> blocks = {};
  Counted<live_objects> counted = {};
};

struct Operation {
  Tensor a, b, c;
  bool is_reproducible = false;
};

struct Preference {
  int algorithm;
  int32_t kernel_rank = 0;
  Counted<live_objects> counted = {};
};

struct Plan {
  Operation operation;
  int device;
  uint64_t workspace;
  int kernel_rank;
  Counted<live_plans> counted = {};
};

struct Event {
  float ms = 0;
  Counted<live_objects> counted = {};
};

using Stream = Counted<live_objects>;

bool IsComplex(int type) { return type == kC64 || type == kC128; }
bool IsHalf(int type) { return type == kF16 || type == kBF16; }
int ScalarType(const Operation& op) { return IsHalf(op.c.type) ? kF32 : op.c.type; }

// Subnormal 16-bit values are kept; infinities and NaNs are not told apart.
struct HalfFormat {
  explicit HalfFormat(int type)
      : bits(type == kF16 ? 10 : 7), bias((1 << (14 - bits)) - 1) {}

  double Decode(uint16_t code) const {
    int exponent = (code & 0x7fff) >> bits, fraction = code & ((1 << bits) - 1);
    if (exponent > 2 * bias) return NAN;
    double value = std::ldexp(fraction + (exponent ? 1 << bits : 0),
                              std::max(exponent, 1) - bias - bits);
    return code >> 15 ? -value : value;
  }

  uint16_t Encode(double value) const {
    if (!(std::abs(value) < std::ldexp(1, bias + 1))) return 0x7fff;
    int exponent = std::max(std::ilogb(value), 1 - bias);
    int digits = int(std::rint(std::ldexp(std::abs(value), bits - exponent)));
    return uint16_t((value < 0) << 15 | (((exponent + bias - 1) << bits) + digits));
  }

  int bits, bias;
};

Value Load(int type, const void* data, int64_t i) {
  if (type == kF32) return static_cast<const float*>(data)[i];
  if (type == kF64) return static_cast<const double*>(data)[i];
  if (type == kC64) return static_cast<const std::complex<float>*>(data)[i];
  if (type == kC128) return static_cast<const Value*>(data)[i];
  return HalfFormat(type).Decode(static_cast<const uint16_t*>(data)[i]);
}

void Store(int type, void* data, int64_t i, Value value) {
  if (type == kF32) static_cast<float*>(data)[i] = float(value.real());
  if (type == kF64) static_cast<double*>(data)[i] = value.real();
  if (type == kC64) static_cast<std::complex<float>*>(data)[i] = value;
  if (type == kC128) static_cast<Value*>(data)[i] = value;
  if (IsHalf(type))
    static_cast<uint16_t*>(data)[i] = HalfFormat(type).Encode(value.real());
}

void AddProducts(const Operation& op, const void* a, const void* b,
                 std::vector<Value>& sums) {
  std::map<int32_t, int64_t> extents, index;
  int64_t terms = 1;
  for (const Tensor* t : {&op.a, &op.b}) {
    for (size_t i = 0; i < t->modes.size(); ++i) extents[t->modes[i]] = t->extents[i];
  }
  for (auto [mode, extent] : extents) terms *= extent;

  auto offset = [&](const Tensor& t) {
    int64_t at = 0;
    for (size_t i = t.modes.size(); i-- > 0;)
      at = at * t.extents[i] + index[t.modes[i]];
    return at;
  };
  auto read = [&](const Tensor& t, const void* data) {
    Value value = Load(t.type, data, offset(t));
    return t.conjugate ? std::conj(value) : value;
  };
  for (int64_t term = 0; term < terms; ++term) {
    int64_t rest = term;
    for (auto [mode, extent] : extents) index[mode] = rest % extent, rest /= extent;
    sums[offset(op.c)] += read(op.a, a) * read(op.b, b);
  }
}

// `add` is given zeros, and adds the products to them.
template <typename Add>
void Evaluate(const Tensor& result, Value alpha, void* d, Add add) {
  int64_t size = 1;
  for (int64_t extent : result.extents) size *= extent;
  std::vector<Value> sums(size);
  add(sums);
  for (int64_t i = 0; i < size; ++i) Store(result.type, d, i, alpha * sums[i]);
}

Tensor Block(const Tensor& tensor, size_t block) {
  return {tensor.blocks[block].second, tensor.type, tensor.modes};
}

bool BlocksMeet(const Tensor& a, size_t i, const Tensor& b, size_t j) {
  for (size_t x = 0; x < a.modes.size(); ++x) {
    for (size_t y = 0; y < b.modes.size(); ++y) {
      if (a.modes[x] == b.modes[y] && a.blocks[i].first[x] != b.blocks[j].first[y])
        return false;
    }
  }
  return true;
}

Tensor Labelled(Tensor tensor, const int32_t* modes, int op = 0) {
  tensor.modes.assign(modes, modes + tensor.extents.size());
  tensor.conjugate = op == kConjugate;
  return tensor;
}

// Checks what both kinds of contraction require, and spoils the workspace.
int Start(intptr_t handle, const Plan* plan, const void* beta, void* workspace,
          uint64_t workspace_bytes) {
  if (active_devices.empty() || active_devices.back() != handle ||
      plan->device != handle || Load(ScalarType(plan->operation), beta, 0) != 0.0 ||
      reinterpret_cast<uintptr_t>(workspace) % 256 != 0) {
    return kInvalid;
  }
  if (workspace_bytes < plan->workspace) return kNoRoom;
  std::fill_n(static_cast<char*>(workspace), plan->workspace, 0x7f);
  return kOk;
}

template <typename T>
int Destroy(T* object) {
  delete object;
  return kOk;
}

template <typename T>
int Reply(T value, void* buffer, size_t size) {
  if (size != sizeof(value)) return kInvalid;
  std::memcpy(buffer, &value, size);
  return kOk;
}

}  // namespace

#define MAY_FAIL() \
  if (ShouldFail(__func__)) return kInternal

extern "C" {

void FailOnce(const char* function) {
  std::lock_guard lock(failure_mutex);
  failing_function = function;
}
void RefuseMixedWidths(int refuse) { refuse_mixed_widths = refuse; }
void SetFastestKernelRank(int rank) { fastest_kernel_rank = rank; }
void SetLaunchMilliseconds(float ms) { launch_ms = ms; }
int ModulesLoaded() { return int(modules_loaded); }
int KernelsRun() { return int(kernels_run); }
int ReproducibleRuns() { return int(reproducible_runs); }
int LiveObjects() { return int(live_objects - 3 * live_plans); }
int LivePlans() { return int(live_plans); }
int PlansMade() { return int(plans_made); }
int ContractionsRun() { return int(contractions_run); }

int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_UNKNOWN", kOk; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, kOk; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  return *context = device, kOk;
}
int cuCtxPushCurrent_v2(intptr_t context) {
  MAY_FAIL();
  return active_devices.push_back(int(context)), kOk;
}
int cuCtxPopCurrent_v2(void*) { return active_devices.pop_back(), kOk; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  static const std::map<int, int> known = {
      {16, 2},          // Processors: few, so that each block takes several tiles.
      {36, 3'201'000},  // The memory's clock,
      {37, 6016},       // and its bus.
      {75, 9},          // Compute capability 9.0.
      {76, 0},         {81, 228 << 10},  // Shared memory for a processor,
      {97, 227 << 10},                   // and for a block.
  };
  return *value = known.contains(attribute) ? known.at(attribute) : 1, kOk;
}
int cuStreamCreate(Stream** stream, int) { return *stream = new Stream, kOk; }
int cuStreamSynchronize(void*) { return kOk; }
int cuStreamDestroy_v2(Stream* stream) { return Destroy(stream); }
int cuEventCreate(Event** event, int) { return *event = new Event, kOk; }
int cuEventRecord(Event* event, void*) { return event->ms = clock_ms, kOk; }
int cuEventElapsedTime(float* ms, Event* start, Event* stop) {
  return *ms = stop->ms - start->ms, kOk;
}
int cuEventDestroy_v2(Event* event) { return Destroy(event); }
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t size, void*) {
  return std::memcpy(to, from, size), kOk;
}
int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t size, void*) {
  return std::memcpy(to, from, size), kOk;
}

// An image is the path of a library that was built from kernels/launch.cc.
int cuModuleLoadData(void** module, const char* image) {
  MAY_FAIL();
  ++modules_loaded;
  return (*module = dlopen(image, RTLD_NOW | RTLD_LOCAL)) ? kOk : kInvalid;
}
int cuModuleUnload(void* module) { return dlclose(module); }
int cuModuleGetFunction(void** kernel, void* module, const char* name) {
  MAY_FAIL();
  *kernel = dlsym(module, (std::string("launch_") + name).c_str());
  return *kernel ? kOk : kInvalid;
}
int cuFuncGetAttribute(int* value, int, void*) { return *value = 2048, kOk; }
int cuFuncSetAttribute(void*, int, int) {
  MAY_FAIL();
  return kOk;
}
int cuLaunchKernel(void (*kernel)(uint32_t, uint32_t, uint32_t, void**),
                   uint32_t blocks, uint32_t, uint32_t, uint32_t threads, uint32_t,
                   uint32_t, uint32_t shared_bytes, void*, void** arguments, void**) {
  MAY_FAIL();
  if (active_devices.empty() || blocks == 0 || shared_bytes > 225 << 10)
    return kInvalid;
  static std::mutex one_at_a_time;
  std::lock_guard lock(one_at_a_time);
  kernel(blocks, threads, shared_bytes, arguments);
  if (shared_bytes > 0) clock_ms += launch_ms;  // Adding partial sums takes no time.
  return ++kernels_run, kOk;
}

const char* CUTENSOR_COMPUTE_DESC_TF32 = "TF32";
const char* CUTENSOR_COMPUTE_DESC_3XTF32 = "3XTF32";
const char* CUTENSOR_COMPUTE_DESC_32F = "32F";
const char* CUTENSOR_COMPUTE_DESC_64F = "64F";

size_t cutensorGetVersion() { return 20900; }

const char* cutensorGetErrorString(int status) {
  if (status == kInvalid) return "CUTENSOR_STATUS_INVALID_VALUE";
  if (status == kUnsupported) return "CUTENSOR_STATUS_NOT_SUPPORTED";
  if (status == kNoRoom) return "CUTENSOR_STATUS_INSUFFICIENT_WORKSPACE";
  return "CUTENSOR_STATUS_INTERNAL_ERROR";
}

// A handle is the number of its device.
int cutensorCreate(intptr_t* handle) { return *handle = active_devices.back(), kOk; }

int cutensorCreateTensorDescriptor(intptr_t, Tensor** tensor, uint32_t rank,
                                   const int64_t* extents, const int64_t* strides,
                                   int type, uint32_t) {
  MAY_FAIL();
  if (strides || std::count(extents, extents + rank, 0)) return kInvalid;
  *tensor = new Tensor{{extents, extents + rank}, type};
  return kOk;
}

int cutensorCreateContraction(intptr_t, Operation** operation, const Tensor* a,
                              const int32_t* a_modes, int a_op, const Tensor* b,
                              const int32_t* b_modes, int b_op, const Tensor* c,
                              const int32_t* c_modes, int, const Tensor*,
                              const int32_t*, const char* compute) {
  MAY_FAIL();
  bool widens = IsHalf(a->type) && c->type == kF32 && !refuse_mixed_widths;
  bool is_double = c->type == kF64 || c->type == kC128;
  if (a->type != b->type || (a->type != c->type && !widens) ||
      is_double != (compute == CUTENSOR_COMPUTE_DESC_64F) ||
      (IsHalf(a->type) && compute != CUTENSOR_COMPUTE_DESC_32F) ||
      (!IsComplex(a->type) && (a_op == kConjugate || b_op == kConjugate))) {
    return kUnsupported;
  }
  *operation = new Operation{Labelled(*a, a_modes, a_op), Labelled(*b, b_modes, b_op),
                             Labelled(*c, c_modes)};
  return kOk;
}

int cutensorOperationDescriptorGetAttribute(intptr_t, const Operation* operation, int,
                                            void* buffer, size_t size) {
  MAY_FAIL();
  return Reply(ScalarType(*operation), buffer, size);
}

int cutensorCreatePlanPreference(intptr_t, Preference** preference, int algorithm,
                                 int) {
  MAY_FAIL();
  return *preference = new Preference{algorithm}, kOk;
}

int cutensorPlanPreferenceSetAttribute(intptr_t, Preference* preference, int attribute,
                                       const int32_t* value, size_t size) {
  MAY_FAIL();
  if (attribute == kKernelRankAttribute) preference->kernel_rank = *value;
  return size == sizeof(*value) ? kOk : kInvalid;
}

int cutensorEstimateWorkspaceSize(intptr_t, const Operation*, const Preference*, int,
                                  uint64_t* bytes) {
  MAY_FAIL();
  return *bytes = kSuggestedWorkspace, kOk;
}

// The default algorithm makes do with any workspace. The others insist on theirs.
int cutensorCreatePlan(intptr_t handle, Plan** plan, const Operation* operation,
                       const Preference* preference, uint64_t limit) {
  MAY_FAIL();
  if (active_devices.empty() || active_devices.back() != handle) return kInvalid;
  Preference none{kDefaultAlgorithm};
  if (!preference) preference = &none;
  if (preference->kernel_rank > 2) return kUnsupported;
  if (preference->algorithm != kDefaultAlgorithm && limit < kWantedWorkspace) {
    return kNoRoom;
  }
  ++plans_made;
  *plan = new Plan{*operation, int(handle), std::min(limit, kWantedWorkspace),
                   preference->kernel_rank};
  return kOk;
}

int cutensorPlanGetAttribute(intptr_t, const Plan* plan, int, void* buffer,
                             size_t size) {
  MAY_FAIL();
  return Reply(plan->workspace, buffer, size);
}

int cutensorContract(intptr_t handle, const Plan* plan, const void* alpha,
                     const void* a, const void* b, const void* beta, const void*,
                     void* d, void* workspace, uint64_t workspace_bytes, void*) {
  MAY_FAIL();
  if (int status = Start(handle, plan, beta, workspace, workspace_bytes)) return status;
  const Operation& op = plan->operation;
  Evaluate(op.c, Load(ScalarType(op), alpha, 0), d,
           [&](auto& sums) { AddProducts(op, a, b, sums); });
  clock_ms += plan->kernel_rank == fastest_kernel_rank ? 1 : 2;
  return ++contractions_run, kOk;
}

int cutensorCreateBlockSparseTensorDescriptor(intptr_t, Tensor** tensor, uint32_t rank,
                                              uint64_t blocks, const uint32_t* counts,
                                              const int64_t* extents,
                                              const int32_t* coordinates,
                                              const int64_t* strides, int type) {
  MAY_FAIL();
  if (strides || rank == 0 || rank > 32 || IsHalf(type)) return kInvalid;
  Tensor made{std::vector<int64_t>(rank), type};
  made.blocks.resize(blocks);
  for (uint32_t axis = 0; axis < rank; extents += counts[axis++]) {
    if (std::count(extents, extents + counts[axis], 0)) return kInvalid;
    for (uint64_t block = 0; block < blocks; ++block) {
      int32_t section = coordinates[block * rank + axis];
      made.blocks[block].first.push_back(section);
      made.blocks[block].second.push_back(extents[section]);
    }
  }
  return *tensor = new Tensor(made), kOk;
}

// Each mode must be in exactly two of the tensors.
int cutensorCreateBlockSparseContraction(
    intptr_t, Operation** operation, const Tensor* a, const int32_t* a_modes, int a_op,
    const Tensor* b, const int32_t* b_modes, int b_op, const Tensor* c,
    const int32_t* c_modes, int, const Tensor* d, const int32_t*, const char* compute) {
  MAY_FAIL();
  bool is_double = c->type == kF64 || c->type == kC128;
  if (a->type != c->type || b->type != c->type || a_op == kConjugate ||
      b_op == kConjugate ||
      compute != (is_double ? CUTENSOR_COMPUTE_DESC_64F : CUTENSOR_COMPUTE_DESC_32F)) {
    return kUnsupported;
  }
  Operation made{Labelled(*a, a_modes), Labelled(*b, b_modes), Labelled(*c, c_modes)};
  std::map<int32_t, int> uses;
  for (const Tensor* tensor : {&made.a, &made.b, &made.c}) {
    for (int32_t mode : tensor->modes) ++uses[mode];
  }
  if (c != d || std::ranges::any_of(uses, [](auto use) { return use.second != 2; }))
    return kInvalid;
  return *operation = new Operation(made), kOk;
}

int cutensorOperationDescriptorSetAttribute(intptr_t, Operation* operation,
                                            int attribute, const int32_t* value,
                                            size_t size) {
  MAY_FAIL();
  if (attribute != kReproducibleAttribute || size != sizeof(*value)) return kInvalid;
  return operation->is_reproducible = *value, kOk;
}

int cutensorBlockSparseContract(intptr_t handle, const Plan* plan, const void* alpha,
                                const void* const* a, const void* const* b,
                                const void* beta, const void*, void* const* d,
                                void* workspace, uint64_t workspace_bytes, void*) {
  MAY_FAIL();
  if (int status = Start(handle, plan, beta, workspace, workspace_bytes)) return status;
  const Operation& op = plan->operation;
  for (size_t k = 0; k < op.c.blocks.size(); ++k) {
    Evaluate(Block(op.c, k), Load(op.c.type, alpha, 0), d[k], [&](auto& sums) {
      for (size_t i = 0; i < op.a.blocks.size(); ++i) {
        if (!BlocksMeet(op.a, i, op.c, k)) continue;
        for (size_t j = 0; j < op.b.blocks.size(); ++j) {
          if (!BlocksMeet(op.b, j, op.c, k) || !BlocksMeet(op.a, i, op.b, j)) continue;
          AddProducts({Block(op.a, i), Block(op.b, j), Block(op.c, k)}, a[i], b[j],
                      sums);
        }
      }
    });
  }
  reproducible_runs += op.is_reproducible;
  return ++contractions_run, kOk;
}

int cutensorDestroyBlockSparseTensorDescriptor(Tensor* tensor) {
  return Destroy(tensor);
}
int cutensorDestroyTensorDescriptor(Tensor* tensor) { return Destroy(tensor); }
int cutensorDestroyOperationDescriptor(Operation* operation) {
  return Destroy(operation);
}
int cutensorDestroyPlanPreference(Preference* preference) {
  return Destroy(preference);
}
int cutensorDestroyPlan(Plan* plan) { return Destroy(plan); }

}  // extern "C"
