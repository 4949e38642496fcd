#include "call.h"

#include <algorithm>
#include <array>
#include <complex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "blocks.h"
#include "contraction.h"
#include "geometry.h"
#include "launch.h"
#include "plan.h"
#include "product.h"
#include "require.h"
#include "solver.h"
#include "sparse_plan.h"
#include "table.h"

namespace jax_cutensor {
namespace {

namespace ffi = xla::ffi;

std::string_view DtypeName(ffi::DataType type) {
  switch (type) {
    case ffi::F16:
      return "float16";
    case ffi::BF16:
      return "bfloat16";
    case ffi::F32:
      return "float32";
    case ffi::F64:
      return "float64";
    case ffi::C64:
      return "complex64";
    case ffi::C128:
      return "complex128";
    default:
      throw std::invalid_argument("a buffer is not of a floating-point type");
  }
}

template <typename T>
T Attribute(const Call& call, const std::string& name) {
  auto value = call.attributes.get<T>(name);
  if (value.has_value()) return *value;
  throw std::invalid_argument("attribute " + name + ": " + value.error().message());
}

template <typename T>
std::vector<T> Values(const Call& call, const std::string& name) {
  auto values = Attribute<ffi::Span<const T>>(call, name);
  return {values.begin(), values.end()};
}

template <typename T>
T Count(const Call& call, const std::string& name) {
  auto value = Attribute<int64_t>(call, name);
  Require(value >= 0 && std::in_range<T>(value),
          "attribute " + name + " is out of range");
  return static_cast<T>(value);
}

// A call's target has the plain format, and perhaps one `other`.
void RequireKnownFormat(const Call& call, int64_t other = kPlainFormat) {
  auto version = Attribute<int64_t>(call, "version");
  if (version != kPlainFormat && version != other) {
    throw std::invalid_argument("this program has format " + std::to_string(version) +
                                ", which needs a later release of jax_cutensor");
  }
  Require(call.further_operands.size() ==
              (version == kAddingFormat || version == kTableFormat),
          "a call has two operands in format 1 or 3, and three in format 2 or 4");
}

ffi::AnyBuffer TableOf(const Call& call) {
  RequireKnownFormat(call, kTableFormat);
  auto table = call.further_operands.get<ffi::AnyBuffer>(0);
  Require(table.has_value() && table->element_type() == ffi::S32,
          "the third operand is not a table of int32");
  return *table;
}

Addend AddendOf(const Call& call) {
  auto addend = call.further_operands.get<ffi::AnyBuffer>(0);
  Require(addend.has_value() && addend->element_type() == call.out.element_type() &&
              std::ranges::equal(addend->dimensions(), call.out.dimensions()),
          "the addend differs from the result in type or shape");
  // XLA must copy an addend that is also an operand before it lets us overwrite it.
  void* out = call.out.untyped_data();
  Require(out != call.lhs.untyped_data() && out != call.rhs.untyped_data(),
          "the result would overwrite an operand");
  std::complex alpha(Attribute<double>(call, "alpha_real"),
                     Attribute<double>(call, "alpha_imag"));
  ffi::DataType type = call.out.element_type();
  Require(alpha.imag() == 0 || type == ffi::C64 || type == ffi::C128,
          "alpha is complex, but the result is real");
  return {addend->untyped_data(), alpha, Attribute<double>(call, "beta")};
}

Tensor Describe(const Call& call, const std::string& role, ffi::AnyBuffer buffer) {
  auto shape = buffer.dimensions();
  return Tensor(DtypeName(buffer.element_type()), {shape.begin(), shape.end()},
                Values<int32_t>(call, role + "_modes"),
                role != "out" && Attribute<bool>(call, "conjugate_" + role));
}

SparseTensor DescribeBlocks(const Call& call, const std::string& role) {
  return {Values<int32_t>(call, role + "_modes"),
          Values<int32_t>(call, role + "_section_counts"),
          Values<int64_t>(call, role + "_extents"),
          Values<int32_t>(call, role + "_coordinates")};
}

Matrices DescribeMatrices(ffi::AnyBuffer buffer, std::string_view operation) {
  auto shape = buffer.dimensions();
  Require(shape.size() == 3, "a buffer is not a batch of matrices");
  return {{shape[0], shape[1], shape[2]}, std::string(operation)};
}

// Beside a real buffer, complex ones are read as real.
cudaDataType_t CommonType(const Call& call) {
  std::array types = {call.lhs.element_type(), call.rhs.element_type(),
                      call.out.element_type()};
  auto is_uniform = [&] { return types[0] == types[1] && types[1] == types[2]; };
  if (!is_uniform()) {
    std::ranges::replace(types, ffi::C64, ffi::F32);
    std::ranges::replace(types, ffi::C128, ffi::F64);
  }
  if (!is_uniform()) throw std::invalid_argument("the buffers differ in width");
  return TypeNamed(DtypeName(types[0]));
}

std::span<const int32_t> Integers(const Call& call, const std::string& name) {
  auto values = Attribute<ffi::Span<const int32_t>>(call, name);
  return {values.begin(), values.size()};
}

void RequireBlockTypes(const Call& call) {
  ffi::DataType type = call.out.element_type();
  Require(type != ffi::F16 && type != ffi::BF16, "blocks must have 32 bits or 64");
  CommonType(call);  // Throws unless the buffers are of one width.
}

void RequireCompiledTypes(const Call& call) {
  std::string types;
  for (ffi::AnyBuffer buffer : {call.lhs, call.rhs, call.out}) {
    types.append(types.empty() ? "" : " ").append(DtypeName(buffer.element_type()));
  }
  Require(types == Attribute<std::string_view>(call, "types"),
          "the kernel was made for buffers of other types");
}

Blocks ReadBlocks(const Call& call) {
  RequireKnownFormat(call, kSignedFormat);
  RequireBlockTypes(call);
  auto list = [&](const std::string& role, ffi::AnyBuffer buffer) {
    return BlockList{Integers(call, role + "_modes"), Integers(call, role + "_extents"),
                     buffer.element_count()};
  };
  Blocks blocks(list("lhs", call.lhs), list("rhs", call.rhs), list("out", call.out),
                Integers(call, "products"));
  Require(blocks.lhs.covered() == call.lhs.element_count() &&
              blocks.rhs.covered() == call.rhs.element_count() &&
              blocks.out.covered() == call.out.element_count(),
          "the blocks do not add up to the buffers' sizes");
  return blocks;
}

std::shared_ptr<const Work> ProductFor(const ActiveDevice& device, const Call& call,
                                       Arithmetic arithmetic) {
  ffi::DataType type = call.out.element_type();
  Require(call.lhs.element_type() == type && call.rhs.element_type() == type,
          "the buffers differ in type");
  return std::make_shared<MatrixProduct>(
      device, arithmetic, TypeNamed(DtypeName(type)),
      DescribeMatrices(call.lhs, Attribute<std::string_view>(call, "lhs_operation")),
      DescribeMatrices(call.rhs, Attribute<std::string_view>(call, "rhs_operation")),
      DescribeMatrices(call.out, "N"), UsableWorkspace(call.workspace.size_bytes()));
}

}  // namespace

Memory MemoryOf(const Call& call) {
  Memory memory{call.lhs.untyped_data(), call.rhs.untyped_data(),
                call.out.untyped_data(), call.workspace.untyped_data(),
                call.workspace.size_bytes()};
  if (call.further_operands.empty()) return memory;
  if (Attribute<int64_t>(call, "version") == kAddingFormat) {
    memory.addend = AddendOf(call);
  } else {
    memory.table = TableOf(call).untyped_data();
  }
  return memory;
}

std::shared_ptr<const Work> PlanFor(const ActiveDevice& device, const Call& call) {
  RequireKnownFormat(call, kAddingFormat);
  Contraction contraction{Describe(call, "lhs", call.lhs),
                          Describe(call, "rhs", call.rhs),
                          Describe(call, "out", call.out),
                          std::string(Attribute<std::string_view>(call, "compute"))};
  Preference hint{AlgorithmNamed(Attribute<std::string_view>(call, "algorithm")),
                  Count<int32_t>(call, "kernel_rank"),
                  Count<uint64_t>(call, "workspace_limit")};

  // The hint may come from another GPU or another version of cuTENSOR.
  uint64_t available = call.workspace.size_bytes();
  try {
    auto plan = CachedPlan(device, contraction, hint);
    if (plan->workspace_bytes() <= available) return plan;
  } catch (const Refused&) {
  }
  return CachedPlan(device, contraction,
                    {.workspace_limit = UsableWorkspace(available)});
}

std::shared_ptr<const Work> SparsePlanFor(const ActiveDevice& device,
                                          const Call& call) {
  RequireKnownFormat(call);
  auto plan =
      CachedPlan(device, {DescribeBlocks(call, "lhs"), DescribeBlocks(call, "rhs"),
                          DescribeBlocks(call, "out"), CommonType(call),
                          Attribute<bool>(call, "reproducible")});
  std::array sizes = {call.lhs.size_bytes(), call.rhs.size_bytes(),
                      call.out.size_bytes()};
  if (!std::ranges::equal(plan->tensor_bytes(), sizes)) {
    throw std::invalid_argument("the blocks do not add up to the buffers' sizes");
  }
  return plan;
}

std::shared_ptr<const Work> LaunchFor(const ActiveDevice& device, const Call& call) {
  RequireKnownFormat(call, kAddingFormat);
  std::array sizes = {call.lhs.size_bytes(), call.rhs.size_bytes(),
                      call.out.size_bytes(), call.workspace.size_bytes()};
  if (!std::ranges::equal(Attribute<ffi::Span<const uint64_t>>(call, "sizes"), sizes)) {
    throw std::invalid_argument("the kernel was made for buffers of other sizes");
  }
  Launch::Grid grid{
      Attribute<uint32_t>(call, "blocks"), Attribute<uint32_t>(call, "adding_blocks"),
      Attribute<uint32_t>(call, "threads"), Attribute<uint32_t>(call, "shared_bytes")};
  auto geometry = Attribute<std::string_view>(call, "geometry");
  bool swap_operands = Attribute<bool>(call, "swap_operands");
  auto [a, b, out, workspace] = sizes;
  if (swap_operands) std::swap(a, b);
  ValidateGeometry(geometry, grid, {a, b, out, workspace, call.out.element_count()});
  for (ffi::AnyBuffer buffer : {call.lhs, call.rhs, call.out}) {
    DtypeName(buffer.element_type());  // Throws unless it is floating-point.
  }
  return std::make_shared<Launch>(device, Attribute<std::string_view>(call, "image"),
                                  geometry, grid, swap_operands);
}

std::shared_ptr<const Work> EmulatedProductFor(const ActiveDevice& device,
                                               const Call& call) {
  RequireKnownFormat(call);
  return ProductFor(device, call, Arithmetic::kEmulated);
}

std::shared_ptr<const Work> NativeProductFor(const ActiveDevice& device,
                                             const Call& call) {
  RequireKnownFormat(call, kAddingFormat);
  return ProductFor(device, call, Arithmetic::kNative);
}

std::shared_ptr<const Work> TableLaunchFor(const ActiveDevice& device,
                                           const Call& call) {
  Blocks blocks = ReadBlocks(call);
  RequireCompiledTypes(call);
  return std::make_shared<TableLaunch>(
      device, Attribute<std::string_view>(call, "image"), blocks,
      Integers(call, "order"), Tiling::Of(Integers(call, "tiling")),
      ffi::ByteWidth(call.out.element_type()));
}

// A solver reads only its first operand, and its workspace holds the second factor.
std::shared_ptr<const Work> SolverLaunchFor(const ActiveDevice& device,
                                            const Call& call) {
  RequireKnownFormat(call);
  ffi::DataType type = call.lhs.element_type();
  Require(DtypeName(type) == Attribute<std::string_view>(call, "type"),
          "the kernel was made for matrices of another type");
  uint64_t item = ffi::ByteWidth(type),
           parts = type == ffi::C64 || type == ffi::C128 ? 2 : 1;
  auto shape = call.lhs.dimensions();
  auto [geometry, grid] = LaunchOfSolver(Attribute<std::string_view>(call, "routine"),
                                         {{shape.begin(), shape.size()},
                                          item,
                                          item / parts,
                                          call.out.size_bytes(),
                                          call.workspace.size_bytes()},
                                         Attribute<uint32_t>(call, "threads"));
  return std::make_shared<Launch>(
      device, Attribute<std::string_view>(call, "image"),
      std::string_view(reinterpret_cast<const char*>(&geometry), sizeof(geometry)),
      grid,
      /*swap_operands=*/false, "solve");
}

std::shared_ptr<const Work> OperandLaunchFor(const ActiveDevice& device,
                                             const Call& call) {
  OperandLaunch::Bytes bytes{TableOf(call).size_bytes(), call.lhs.size_bytes(),
                             call.rhs.size_bytes(), call.out.size_bytes(),
                             call.workspace.size_bytes()};
  RequireCompiledTypes(call);
  auto grids = Values<int32_t>(call, "grids");
  std::vector<OperandLaunch::Kernel> kernels;
  std::istringstream names(std::string(Attribute<std::string_view>(call, "kernels")));
  for (std::string name; names >> name;) {
    size_t place = 2 * kernels.size();
    Require(place + 1 < grids.size(), "a kernel lacks its grid");
    kernels.push_back({name, static_cast<uint32_t>(grids[place]),
                       static_cast<uint32_t>(grids[place + 1])});
  }
  return std::make_shared<OperandLaunch>(
      device, Attribute<std::string_view>(call, "image"), kernels,
      Count<uint32_t>(call, "threads"), bytes);
}

void RunOnHost(const Call& call, const Helpers& helpers) {
  ffi::AnyBuffer table = TableOf(call);
  RequireBlockTypes(call);
  Description description(
      {table.typed_data<int32_t>(), table.element_count()},
      {call.lhs.element_count(), call.rhs.element_count(), call.out.element_count()});
  Blocks blocks = description.blocks();

  auto on_host = [](ffi::AnyBuffer buffer) {
    ffi::DataType type = buffer.element_type();
    bool is_complex = type == ffi::C64 || type == ffi::C128;
    return HostBuffer{buffer.untyped_data(), is_complex ? 2u : 1u};
  };
  ffi::DataType type = call.out.element_type();
  std::span out(static_cast<char*>(call.out.untyped_data()), call.out.size_bytes());
  std::ranges::fill(out.subspan(blocks.out.covered() * ffi::ByteWidth(type)), '\0');
  ContractOnHost(blocks, on_host(call.lhs), on_host(call.rhs), on_host(call.out),
                 type == ffi::F64 || type == ffi::C128, helpers);
}

}  // namespace jax_cutensor
