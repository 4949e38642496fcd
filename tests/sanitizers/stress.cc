// Drives the shim's handlers and caches over the stand-in. scripts/sanitize runs it.

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <latch>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "cache.h"
#include "checks.h"
#include "cublas.h"
#include "plan.h"
#include "programs.h"
#include "stopwatch.h"

extern "C" {
void FailAfter(int calls);
void FailOnce(const char* function);
const char* FailedFunction();
int LiveAllocations();
int LiveCublasDescriptors();
int LiveModules();
int LiveObjects();
int LivePlans();
int PushedContexts();
}

namespace sanitizers {
namespace {

constexpr int kThreads = 8, kDevices = 3;
constexpr int kCapacity = jax_cutensor::kCacheCapacity;
constexpr Program* kPrograms[] = {Dense,    BlockSparse, Kernel,      DirectKernel,
                                  Emulated, Native,      TableKernel, OperandKernel};
constexpr int kImages = 3;  // The two dense kernels share one.

void ExpectProduct(CallSite& site, int device, bool initialize = true) {
  Buffers buffers = NewBuffers();
  std::string error = site.Run(device, buffers, initialize);
  Expect(error.empty(), error);
  Expect(std::ranges::equal(buffers.out.values, kProduct), "the product is wrong");
}

void ExpectOnlyFullCaches() {
  Expect(LivePlans() == 2 * kCapacity, "the plans are not just the caches'");
  Expect(LiveModules() == kCapacity, "the modules are not just the cache's");
  Expect(LiveObjects() == 0, "a descriptor, stream or event leaked");
  Expect(LiveCublasDescriptors() == 0, "a descriptor of cuBLASLt leaked");
  Expect(LiveAllocations() == 0, "a table leaked");
  Expect(PushedContexts() == 0, "a context was left current");
}

// What the tuner does: it holds a plan with no executable, and times it.
void TimeAPlan(int ordinal, int32_t key) {
  using namespace jax_cutensor;
  ActiveDevice device(ordinal);
  auto [lhs, rhs, out, unused] = NewBuffers();
  Fill(device, reinterpret_cast<CUdeviceptr>(out.values.data()), 32, "odd");
  auto plan = CachedPlan(device,
                         {Tensor("float64", lhs.shape, {-1, 0, 2 + key}, false),
                          Tensor("float64", rhs.shape, {-1, 2 + key, 1}, false),
                          Tensor("float64", out.shape, {-1, 0, 1}, false), "64F"},
                         Preference());
  Milliseconds(device, *plan,
               {lhs.values.data(), rhs.values.data(), out.values.data(), nullptr, 0},
               2);
  Expect(std::ranges::equal(out.values, kProduct), "the timed product is wrong");
}

// All start with nothing loaded or cached. They share executables that outlast their
// places in the caches, and race to make the same plans for executables of their own.
void ThreadsEvictWhatOthersUse() {
  std::vector<std::unique_ptr<CallSite>> shared;
  for (Program* program : kPrograms) shared.push_back(program(0));
  std::latch start(kThreads);
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      start.arrive_and_wait();
      jax_cutensor::GetDriver(""), jax_cutensor::GetCutensor("");  // This program.
      jax_cutensor::GetCublas("");
      for (int step = 0; step < kCapacity / 2; ++step) {
        int device = (thread / 2 + step) % kDevices;
        int32_t key = 1 + thread / 2 * kCapacity + step;
        // The last two run real kernels, which are too slow for every step.
        size_t count = std::size(kPrograms) - (step % 7 == 0 ? 0 : 2);
        for (size_t i = 0; i < count; ++i) ExpectProduct(*shared[i], device, step % 2);
        for (size_t i = 0; i < count; ++i) ExpectProduct(*kPrograms[i](key), device);
        if (step % 8 == 0) TimeAPlan(device, key);
      }
    });
  }
  threads.clear();
  Expect(LivePlans() == 2 * (kCapacity + kDevices) &&
             LiveModules() == kCapacity + kImages * kDevices,
         "the shared executables do not hold evicted work");
  shared.clear();
  ExpectOnlyFullCaches();
}

// tests/native/test_library_failures.py checks the messages. This watches unwinding.
void EachCallFailsInTurn() {
  int device = kDevices;
  for (Program* program : kPrograms) {
    bool has_failed = true;
    for (int calls = 0; has_failed; ++calls, ++device) {
      auto site = program(1);
      Buffers buffers = NewBuffers();
      FailAfter(calls);
      site->Run(device, buffers, true);
      has_failed = FailedFunction();
      FailOnce("");
      ExpectProduct(*site, device);
    }
  }
  ExpectOnlyFullCaches();
}

void ExpectRefusal(CallSite& site, Buffers buffers) {
  Expect(!site.Run(0, buffers, false).empty(), "a bad call was not refused");
  Expect(std::ranges::count(buffers.out.values, 0.0) == std::ssize(buffers.out.values),
         "a bad call wrote its result");
}

void BadCallsTouchNothing() {
  for (Program* program : kPrograms) {
    if (program == OperandKernel) continue;  // Only its kernels can tell.
    for (Buffer Buffers::* role : {&Buffers::lhs, &Buffers::rhs, &Buffers::out}) {
      Buffers buffers = NewBuffers();
      buffers.*role = {{1, 2}, {0, 0}};
      ExpectRefusal(*program(1), buffers);
    }
  }
  for (const char* name :
       {"lhs_section_counts", "rhs_coordinates", "out_section_counts"}) {
    for (std::vector<int32_t> values :
         {std::vector<int32_t>{}, {0}, {-1, -1}, {INT32_MAX, INT32_MIN}, {0, 1, 2}}) {
      auto site = BlockSparse(1);
      site->SetArray(name, values);
      ExpectRefusal(*site, NewBuffers());
    }
  }
  for (size_t length : {0, 1067, 1068, 3583, 3584, 5000}) {
    auto site = Kernel(1);
    site->SetString("geometry", std::string(length, '\xff'));
    ExpectRefusal(*site, NewBuffers());
  }
}

void SumsStayWithinTheirAddends() {
  for (Program* program : {Dense, Kernel, DirectKernel}) {
    auto site = program(1);
    site->SetScalar<int64_t>("version", 2);
    site->SetScalar("alpha_real", 2.0);
    site->SetScalar("alpha_imag", 0.0);
    site->SetScalar("beta", -1.0);
    ExpectRefusal(*site, NewBuffers());

    Buffers buffers = NewBuffers();
    Buffer small{{1, 1, 2}, {0, 0}}, addend{buffers.out.shape, {4, 5, 10, 11}};
    Expect(!site->Run(0, buffers, true, &small).empty(), "a small addend was taken");
    // The first sum is the product again, and so is the second, which is in place.
    for (Buffer* each : {&addend, &buffers.out}) {
      std::string error = site->Run(0, buffers, true, each);
      Expect(error.empty(), error);
      Expect(std::ranges::equal(buffers.out.values, kProduct), "the sum is wrong");
    }
  }
}

// XLA's threads are not joined, so they run on while static objects are destroyed.
void LeaveWorkInFlight() {
  static std::latch running(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    std::thread([thread] {
      for (int32_t step = 0;; ++step) {
        for (Program* program : kPrograms) {
          ExpectProduct(*program(step), thread % kDevices);
        }
        if (step == 0) running.count_down();
      }
    }).detach();
  }
  running.wait();
}

}  // namespace
}  // namespace sanitizers

int main() {
  using namespace sanitizers;
  // This runs after the shim's static objects have died, and lets threads meet them.
  std::atexit([] { std::this_thread::sleep_for(std::chrono::milliseconds(300)); });
  jax_cutensor::StateTypeId()->type_id = 1;  // As registering it would.
  ThreadsEvictWhatOthersUse();
  EachCallFailsInTurn();
  BadCallsTouchNothing();
  SumsStayWithinTheirAddends();
  HelpersShareTheHostsProduct();
#ifdef SPOILS_TABLES
  SpoiltTablesStayWithinTheirBuffers();
#endif
  LeaveWorkInFlight();
}
