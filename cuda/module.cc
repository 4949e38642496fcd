// The Python module. jax_cutensor/_native.pyi describes it.

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <tuple>
#include <vector>

#include "contraction.h"
#include "device.h"
#include "handler.h"
#include "libraries.h"
#include "plan.h"
#include "plan_cache.h"
#include "stopwatch.h"

namespace jax_cutensor {
namespace {

namespace nb = nanobind;

using TensorTuple =
    std::tuple<std::string, std::vector<int64_t>, std::vector<int32_t>, bool>;
using ContractionTuple = std::tuple<TensorTuple, TensorTuple, TensorTuple, std::string>;
using PreferenceTuple = std::tuple<std::string, int32_t, uint64_t>;
using MemoryTuple = std::tuple<uintptr_t, uintptr_t, uintptr_t, uintptr_t, uint64_t>;

Contraction FromTuple(const ContractionTuple& contraction) {
  const auto& [lhs, rhs, out, compute] = contraction;
  return {std::make_from_tuple<Tensor>(lhs), std::make_from_tuple<Tensor>(rhs),
          std::make_from_tuple<Tensor>(out), compute};
}

Preference FromTuple(const PreferenceTuple& preference) {
  const auto& [algorithm, kernel_rank, workspace_limit] = preference;
  return {AlgorithmNamed(algorithm), kernel_rank, workspace_limit};
}

Memory FromTuple(const MemoryTuple& memory) {
  const auto& [lhs, rhs, out, workspace, workspace_bytes] = memory;
  return {reinterpret_cast<void*>(lhs), reinterpret_cast<void*>(rhs),
          reinterpret_cast<void*>(out), reinterpret_cast<void*>(workspace),
          workspace_bytes};
}

size_t Load(const std::string& cutensor, const std::string& driver) {
  GetDriver(driver.c_str());
  return GetCutensor(cutensor.c_str()).version;
}

uint64_t Suggest(int ordinal, const ContractionTuple& contraction) {
  return SuggestedWorkspace(ActiveDevice(ordinal), FromTuple(contraction));
}

uint64_t Require(int ordinal, const ContractionTuple& contraction,
                 const PreferenceTuple& preference) {
  return CachedPlan(ActiveDevice(ordinal), FromTuple(contraction),
                    FromTuple(preference))
      ->workspace_bytes();
}

double Time(int ordinal, const ContractionTuple& contraction,
            const PreferenceTuple& preference, const MemoryTuple& memory, int runs) {
  ActiveDevice device(ordinal);
  auto plan = CachedPlan(device, FromTuple(contraction), FromTuple(preference));
  return Milliseconds(device, *plan, FromTuple(memory), runs);
}

void FillWith(int ordinal, CUdeviceptr data, uint64_t bytes, const nb::bytes& pattern) {
  std::string_view view(pattern.c_str(), pattern.size());
  nb::gil_scoped_release release;
  Fill(ActiveDevice(ordinal), data, bytes, view);
}

double Bandwidth(int ordinal) { return PeakBytesPerMillisecond(ActiveDevice(ordinal)); }

nb::dict Stages() {
  nb::dict stages;
  stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(Instantiate));
  stages["initialize"] = nb::capsule(reinterpret_cast<void*>(Initialize));
  stages["execute"] = nb::capsule(reinterpret_cast<void*>(Execute));
  return stages;
}

nb::dict StateType() {
  nb::dict type;
  type["type_id"] = nb::capsule(StateTypeId());
  type["type_info"] = nb::capsule(StateTypeInfo());
  return type;
}

}  // namespace

NB_MODULE(_native, m) {
  nb::exception<Refused>(m, "Refused", PyExc_RuntimeError);
  m.attr("FFI_API_VERSION") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  m.attr("PLAN_CACHE_CAPACITY") = kPlanCacheCapacity;
  m.def("stages", Stages);
  m.def("state_type", StateType);

  using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;
  m.def("load", Load, ReleaseGil());
  m.def("suggested_workspace", Suggest, ReleaseGil());
  m.def("required_workspace", Require, ReleaseGil());
  m.def("milliseconds", Time, ReleaseGil());
  m.def("peak_bytes_per_ms", Bandwidth, ReleaseGil());
  m.def("fill", FillWith);
}

}  // namespace jax_cutensor
