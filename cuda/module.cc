// The Python module. jax_cutensor/_native.pyi describes it.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <tuple>
#include <vector>

#include "cache.h"
#include "contraction.h"
#include "device.h"
#include "handler.h"
#include "host.h"
#include "launch.h"
#include "libraries.h"
#include "plan.h"
#include "product.h"
#include "require.h"
#include "sparse_plan.h"
#include "stopwatch.h"
#include "table.h"

namespace jax_cutensor {
namespace {

namespace nb = nanobind;

using TensorTuple =
    std::tuple<std::string, std::vector<int64_t>, std::vector<int32_t>, bool>;
using ContractionTuple = std::tuple<TensorTuple, TensorTuple, TensorTuple, std::string>;
using SparseTuple = std::tuple<std::vector<int32_t>, std::vector<int32_t>,
                               std::vector<int64_t>, std::vector<int32_t>>;
using PreferenceTuple = std::tuple<std::string, int32_t, uint64_t>;
using GridTuple = std::tuple<uint32_t, uint32_t, uint32_t, uint32_t>;
using MatricesTuple = std::tuple<std::array<int64_t, 3>, std::string>;
using ProductTuple =
    std::tuple<std::string, MatricesTuple, MatricesTuple, MatricesTuple>;
template <typename... Constraints>
using Flat = nb::ndarray<nb::ndim<1>, nb::c_contig, nb::device::cpu, Constraints...>;
using Words = Flat<const int32_t>;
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

uint64_t RequireDense(int ordinal, const ContractionTuple& contraction,
                      const PreferenceTuple& preference) {
  return CachedPlan(ActiveDevice(ordinal), FromTuple(contraction),
                    FromTuple(preference))
      ->workspace_bytes();
}

uint64_t RequireSparse(int ordinal,
                       const std::tuple<SparseTuple, SparseTuple, SparseTuple>& tensors,
                       const std::string& dtype, bool reproducible) {
  auto read = [](const SparseTuple& tensor) {
    const auto& [modes, section_counts, extents, coordinates] = tensor;
    return SparseTensor{modes, section_counts, extents, coordinates};
  };
  const auto& [lhs, rhs, out] = tensors;
  return CachedPlan(ActiveDevice(ordinal),
                    {read(lhs), read(rhs), read(out), TypeNamed(dtype), reproducible})
      ->workspace_bytes();
}

double TimePlan(int ordinal, const ContractionTuple& contraction,
                const PreferenceTuple& preference, const MemoryTuple& memory,
                int runs) {
  ActiveDevice device(ordinal);
  auto plan = CachedPlan(device, FromTuple(contraction), FromTuple(preference));
  return Milliseconds(device, *plan, FromTuple(memory), runs);
}

size_t LoadCublas(const std::string& path) {
  return GetCublas(path.c_str()).GetVersion.unchecked();
}

MatrixProduct Emulate(const ActiveDevice& device, const ProductTuple& product,
                      uint64_t buffer_bytes) {
  auto read = [](const MatricesTuple& matrices) {
    return Matrices{std::get<0>(matrices), std::get<1>(matrices)};
  };
  const auto& [dtype, lhs, rhs, out] = product;
  return MatrixProduct(device, Arithmetic::kEmulated, TypeNamed(dtype), read(lhs),
                       read(rhs), read(out), UsableWorkspace(buffer_bytes));
}

uint64_t RequireEmulated(int ordinal, const ProductTuple& product, uint64_t limit) {
  auto work = Emulate(ActiveDevice(ordinal), product, limit);
  if (!work.is_emulated()) throw Refused("cuBLASLt does not emulate it in this room");
  return work.workspace_bytes();
}

double TimeEmulated(int ordinal, const ProductTuple& product, const MemoryTuple& memory,
                    int runs) {
  ActiveDevice device(ordinal);
  Memory buffers = FromTuple(memory);
  return Milliseconds(device, Emulate(device, product, buffers.workspace_bytes),
                      buffers, runs);
}

std::string_view View(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

double TimeLaunch(int ordinal, const nb::bytes& image, const nb::bytes& geometry,
                  const GridTuple& grid, bool swap_operands, const MemoryTuple& memory,
                  int runs) {
  auto image_view = View(image), geometry_view = View(geometry);
  nb::gil_scoped_release release;
  ActiveDevice device(ordinal);
  auto [blocks, adding_blocks, threads, shared_bytes] = grid;
  Launch launch(device, image_view, geometry_view,
                {blocks, adding_blocks, threads, shared_bytes}, swap_operands);
  return Milliseconds(device, launch, FromTuple(memory), runs);
}

// Python's own tables fit the buffers that it gives them, whatever their sizes are.
Description Describe(const Words& words) {
  return {{words.data(), words.size()}, {UINT64_MAX, UINT64_MAX, UINT64_MAX}};
}

nb::bytes LayOutTable(const Words& table, const std::vector<int32_t>& tiling) {
  std::string bytes = LayOutOperand(Describe(table), Tiling::Of(tiling));
  return nb::bytes(bytes.data(), bytes.size());
}

void ContractArrays(const Words& table, const Flat<nb::ro>& lhs,
                    const Flat<nb::ro>& rhs, const Flat<>& out) {
  bool is_double = out.dtype() == nb::dtype<double>() || out.itemsize() == 16;
  auto on_host = [&](const auto& array) {
    size_t parts = array.itemsize() / (is_double ? 8 : 4);
    Require(parts == 1 || parts == 2, "the buffers differ in width");
    return HostBuffer{const_cast<void*>(static_cast<const void*>(array.data())), parts};
  };
  Description description({table.data(), table.size()},
                          {lhs.size(), rhs.size(), out.size()});
  ContractOnHost(description.blocks(), on_host(lhs), on_host(rhs), on_host(out),
                 is_double, Helpers{});
}

double TimeTable(int ordinal, const nb::bytes& image, const Words& table,
                 const std::vector<int32_t>& tiling, uint64_t out_item_bytes,
                 const MemoryTuple& memory, int runs) {
  auto image_view = View(image);
  Description description = Describe(table);
  nb::gil_scoped_release release;
  ActiveDevice device(ordinal);
  TableLaunch launch(device, image_view, description.blocks(), description.order,
                     Tiling::Of(tiling), out_item_bytes);
  return Milliseconds(device, launch, FromTuple(memory), runs);
}

void FillWith(int ordinal, CUdeviceptr data, uint64_t bytes, const nb::bytes& pattern) {
  auto view = View(pattern);
  nb::gil_scoped_release release;
  Fill(ActiveDevice(ordinal), data, bytes, view);
}

void CopyOn(int ordinal, CUdeviceptr to, CUdeviceptr from, uint64_t bytes) {
  Copy(ActiveDevice(ordinal), to, from, bytes);
}

nb::dict Properties(int ordinal) {
  ActiveDevice device(ordinal);
  nb::dict properties;
  auto add = [&](const char* name, CUdevice_attribute attribute) {
    properties[name] = device.Attribute(attribute);
  };
  add("major", CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  add("minor", CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  add("processors", CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  add("shared_bytes", CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  add("kilohertz", CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
  add("memory_kilohertz", CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
  add("memory_bus_bits", CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
  add("cache_bytes", CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  add("float64_ratio", CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO);
  return properties;
}

nb::dict Capsules(Stages stages) {
  nb::dict capsules;
  capsules["instantiate"] = nb::capsule(reinterpret_cast<void*>(stages.instantiate));
  capsules["initialize"] = nb::capsule(reinterpret_cast<void*>(stages.initialize));
  capsules["execute"] = nb::capsule(reinterpret_cast<void*>(stages.execute));
  return capsules;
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
  nb::exception<OutOfMemory>(m, "OutOfMemory", PyExc_RuntimeError);
  m.attr("FFI_API_VERSION") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  m.attr("CACHE_CAPACITY") = kCacheCapacity;
  m.def("cutensor_stages", [] { return Capsules(CutensorStages()); });
  m.def("kernel_stages", [] { return Capsules(KernelStages()); });
  m.def("sparse_stages", [] { return Capsules(SparseStages()); });
  m.def("emulated_stages", [] { return Capsules(EmulatedStages()); });
  m.def("table_stages", [] { return Capsules(TableStages()); });
  m.def("operand_stages", [] { return Capsules(OperandStages()); });
  m.def("solver_stages", [] { return Capsules(SolverStages()); });
  m.def("product_stages", [] { return Capsules(ProductStages()); });
  m.def("host_handler",
        [] { return nb::capsule(reinterpret_cast<void*>(ExecuteOnHost)); });
  m.def("state_type", StateType);

  using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;
  m.def("load", Load, ReleaseGil());
  m.def("suggested_workspace", Suggest, ReleaseGil());
  m.def("required_workspace", RequireDense, ReleaseGil());
  m.def("sparse_workspace", RequireSparse, ReleaseGil());
  m.def("time_plan", TimePlan, ReleaseGil());
  m.def("load_cublas", LoadCublas, ReleaseGil());
  m.def("load_emulation", [] { GetEmulation(); });
  m.def("emulated_workspace", RequireEmulated, ReleaseGil());
  m.def("time_emulated", TimeEmulated, ReleaseGil());
  m.def("accuracy_override", AccuracyOverride);
  m.def("time_launch", TimeLaunch);
  m.def("time_table", TimeTable);
  m.def("properties", Properties);
  m.def("contract_on_host", ContractArrays);
  m.def("lay_out_table", LayOutTable);
  m.def("fill", FillWith);
  m.def("copy", CopyOn, ReleaseGil());
}

}  // namespace jax_cutensor
