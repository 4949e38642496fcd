// An imitation of the CUDA driver. Its work is done by the time that a call returns.

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "controls.h"

namespace stand_in {
namespace {

constexpr int kMostContexts = 8;
thread_local int contexts[kMostContexts];  // Each is its device's number.
thread_local int context_count;

struct Event {
  float ms = 0;
  Counted<live_objects> counted = {};
};

using Stream = Counted<live_objects>;

// Work is done as it is captured, so launching its graph only takes as long again.
using Graph = Event;
thread_local float capture_began_ms;

struct Kernel {
  void (*launch)(uint32_t blocks, uint32_t threads, uint32_t shared_bytes, void**);
  int device;
  bool takes_time;  // Adding partial sums takes none.
};

// It owns its kernels, so AddressSanitizer sees one that is launched too late.
struct LoadedModule {
  void* library;
  std::map<std::string, Kernel> kernels = {};
  Counted<live_modules> counted = {};
};

}  // namespace

int ActiveDevice() { return context_count > 0 ? contexts[context_count - 1] : -1; }

extern "C" {

int cuGetErrorName(int status, const char** name) {
  *name =
      status == kDriverOutOfMemory ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN";
  return kOk;
}

int cuDeviceGet(int* device, int ordinal) {
  MAY_FAIL();
  return *device = ordinal, kOk;
}

int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  MAY_FAIL();
  return *context = device, kOk;
}

int cuCtxPushCurrent_v2(intptr_t context) {
  MAY_FAIL();
  if (context_count == kMostContexts) return kInvalid;
  pushed_contexts.Add(1);
  return contexts[context_count++] = int(context), kOk;
}

int cuCtxPopCurrent_v2(void*) {
  if (context_count == 0) return kInvalid;
  --context_count, pushed_contexts.Add(-1);
  return PlannedStatus(__func__);
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  MAY_FAIL();
  static const auto& known = *new std::map<int, int>{
      {16, 2},               // Processors: few, so that each block takes several tiles.
      {13, 66 * 1'980'000},  // Their clock, at which they match an H200's 132.
      {36, 3'201'000},       // The memory's clock,
      {37, 6016},            // and its bus.
      {38, 60 << 20},        // The L2 cache.
      {75, 9},               // The compute capability,
      {76, 0},               // and its minor part.
      {87, 2},               // How many times faster float32 is than float64.
      {81, 228 << 10},       // Shared memory for a processor,
      {97, 227 << 10},       // and for a block.
  };
  return *value = known.contains(attribute) ? known.at(attribute) : 1, kOk;
}

int cuStreamCreate(Stream** stream, int) {
  MAY_FAIL();
  return *stream = new Stream, kOk;
}

int cuStreamSynchronize(void*) { return PlannedStatus(__func__); }
int cuStreamDestroy_v2(Stream* stream) { return Destroy(stream, __func__); }

int cuEventCreate(Event** event, int) {
  MAY_FAIL();
  return *event = new Event, kOk;
}

int cuEventRecord(Event* event, void*) {
  MAY_FAIL();
  return event->ms = clock_ms, kOk;
}

int cuEventElapsedTime(float* ms, Event* start, Event* stop) {
  MAY_FAIL();
  return *ms = stop->ms - start->ms, kOk;
}

int cuEventDestroy_v2(Event* event) { return Destroy(event, __func__); }

int cuStreamBeginCapture_v2(void*, int) {
  MAY_FAIL();
  return capture_began_ms = clock_ms, kOk;
}

int cuStreamEndCapture(void*, Graph** graph) {
  MAY_FAIL();
  return *graph = new Graph{clock_ms - capture_began_ms}, kOk;
}

int cuGraphInstantiateWithFlags(Graph** executable, const Graph* graph, uint64_t) {
  MAY_FAIL();
  return *executable = new Graph(*graph), kOk;
}

int cuGraphLaunch(const Graph* executable, void*) {
  MAY_FAIL();
  return clock_ms += executable->ms, kOk;
}

int cuGraphDestroy(Graph* graph) { return Destroy(graph, __func__); }
int cuGraphExecDestroy(Graph* executable) { return Destroy(executable, __func__); }

int cuMemAlloc_v2(void** address, size_t size) {
  MAY_FAIL();
  live_allocations.Add(1);
  return *address = std::malloc(size), kOk;
}

int cuMemFree_v2(void* address) {
  std::free(address), live_allocations.Add(-1);
  return PlannedStatus(__func__);
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t size, void*) {
  MAY_FAIL();
  return std::memcpy(to, from, size), kOk;
}

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t size, void*) {
  MAY_FAIL();
  return std::memcpy(to, from, size), kOk;
}

// An image is the path of a library that was built from kernels/launch.cc.
int cuModuleLoadData(LoadedModule** module, const char* image) {
  MAY_FAIL();
  void* library = dlopen(image, RTLD_NOW | RTLD_LOCAL);
  if (!library) return kInvalid;
  *module = new LoadedModule{library};
  for (std::string name : {"contract", "add_partials", "solve", "clear", "check",
                           "begin", "rotate", "finish"}) {
    if (void* launch = dlsym(library, ("launch_" + name).c_str())) {
      (*module)->kernels[name] = {decltype(Kernel::launch)(launch), ActiveDevice(),
                                  name != "add_partials"};
    }
  }
  return kOk;
}

int cuModuleUnload(LoadedModule* module) {
  dlclose(module->library);
  return Destroy(module, __func__);
}

int cuModuleGetFunction(const Kernel** kernel, const LoadedModule* module,
                        const char* name) {
  MAY_FAIL();
  if (!module->kernels.contains(name)) return kInvalid;
  return *kernel = &module->kernels.at(name), kOk;
}

int cuFuncGetAttribute(int* value, int, const Kernel*) {
  MAY_FAIL();
  return *value = 2048, kOk;
}

int cuFuncSetAttribute(const Kernel*, int, int) { return PlannedStatus(__func__); }

int cuLaunchKernel(const Kernel* kernel, uint32_t blocks, uint32_t, uint32_t,
                   uint32_t threads, uint32_t, uint32_t, uint32_t shared_bytes, void*,
                   void** arguments, void**) {
  MAY_FAIL();
  if (ActiveDevice() != kernel->device || blocks == 0 || shared_bytes > 225 << 10) {
    return kInvalid;
  }
  kernel->launch(blocks, threads, shared_bytes, arguments);
  if (kernel->takes_time) clock_ms += launch_ms;
  return kernels_run.Add(1), kOk;
}

}  // extern "C"
}  // namespace stand_in
