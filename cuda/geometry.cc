#include "geometry.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <span>
#include <vector>

#include "require.h"

namespace jax_cutensor {
namespace {

// What kernels/geometry.cuh declares. Exported programs hold it, so it cannot change.
struct Geometry {
  struct Range {
    uint32_t size, begin, end;
  };
  struct Side {
    Range range;
    uint32_t workers, period;
  };
  struct Axis {
    uint64_t strides[3], last;
    uint32_t unread[4];
  };
  struct Digit {
    uint32_t extent, unread[3];
    uint64_t stride;
  };

  uint64_t out_size;
  uint32_t groups, units, chunks, tiles_per_unit, axis_count, unread_offsets[5];
  uint32_t staging_start, staging_slice;
  Range copies[3];
  Side batch, rows, columns, terms;
  uint32_t workers;
  Axis axes[31];
  Digit digits[80];
};

static_assert(sizeof(Geometry) == 3584);

enum Role { kA, kB, kOut };

std::span<const Geometry::Digit> DigitsOf(const Geometry& geometry,
                                          Geometry::Range range) {
  Require(range.begin <= range.end && range.end <= std::size(geometry.digits),
          "the geometry is damaged");
  return {geometry.digits + range.begin, geometry.digits + range.end};
}

// The ranges in which threads count their accesses to one tile of a tensor.
std::vector<Geometry::Range> Accesses(const Geometry& geometry, Role role) {
  Geometry::Range copy = geometry.copies[role];
  if (role != kOut || copy.begin != copy.end) return {copy};
  // Sums that are not copied out of shared memory are stored where they are made.
  return {geometry.batch.range, geometry.rows.range, geometry.columns.range};
}

// Whether the last access to a tensor's last tile starts within so many bytes.
bool Fits(const Geometry& geometry, Role role, uint64_t bytes) {
  Require(geometry.axis_count <= std::size(geometry.axes), "the geometry is damaged");
  auto advance = [&](uint64_t steps, uint64_t stride) {
    uint64_t distance;
    bool overruns =
        __builtin_mul_overflow(steps, stride, &distance) || distance > bytes;
    bytes = overruns ? 0 : bytes - distance;
  };
  for (const auto& axis : std::span(geometry.axes, geometry.axis_count)) {
    advance(axis.last, axis.strides[role]);
  }
  for (Geometry::Range range : Accesses(geometry, role)) {
    for (const auto& digit : DigitsOf(geometry, range)) {
      advance(digit.extent - 1, digit.stride);
    }
  }
  return bytes > 0;
}

void ValidateTiled(std::string_view bytes, const Launch::Grid& grid,
                   const BufferSizes& sizes) {
  Geometry geometry;
  Require(bytes.size() == sizeof(geometry), "the geometry has the wrong length");
  std::memcpy(&geometry, bytes.data(), sizeof(geometry));
  Require(grid.blocks > 0 && grid.blocks == uint64_t{geometry.groups} * geometry.chunks,
          "the geometry is for another number of blocks");
  uint64_t staging = uint64_t{geometry.staging_slice} * geometry.terms.workers;
  Require(grid.shared_bytes >= geometry.staging_start + staging,
          "the geometry needs more shared memory");
  Require(Fits(geometry, kA, sizes.a) && Fits(geometry, kB, sizes.b),
          "the geometry reaches beyond an operand");
  Require(geometry.out_size == sizes.out_elements,
          "the geometry is for a result of another size");

  // In a split sum, each chunk has its own result in the workspace, at least as wide.
  bool is_split = grid.adding_blocks > 0;
  uint64_t room = is_split ? sizes.workspace / geometry.chunks : sizes.out;
  Require(is_split == (sizes.workspace > 0) && room >= sizes.out,
          "the workspace does not match the partial sums");
  Require(Fits(geometry, kOut, room), "the geometry reaches beyond the result");
}

// What kernels/direct.cu declares.
struct Fibres {
  struct Mode {
    uint32_t extent, unread[2], strides[3];
  };

  uint32_t fibres, chunks, mode_count;
  Mode modes[12];
  uint32_t short_indices[2][32][3];
};

static_assert(sizeof(Fibres) == 1068);

// Where the last access to a tensor starts.
uint64_t Reach(const Fibres& geometry, Role role) {
  Require(geometry.mode_count <= std::size(geometry.modes), "the geometry is damaged");
  uint64_t reach = 0;
  for (const auto& mode : std::span(geometry.modes, geometry.mode_count)) {
    // Nothing in bounds is this far, and the cap keeps the sum from overflowing.
    reach +=
        std::min(uint64_t{mode.extent - 1} * mode.strides[role], uint64_t{1} << 56);
  }
  for (const auto& index : geometry.short_indices) {
    uint32_t furthest = 0;
    for (const auto& offsets : index) furthest = std::max(furthest, offsets[role]);
    reach += furthest;
  }
  return reach;
}

void ValidateDirect(std::string_view bytes, const Launch::Grid& grid,
                    const BufferSizes& sizes) {
  Fibres geometry;
  std::memcpy(&geometry, bytes.data(), sizeof(geometry));
  Require(Reach(geometry, kA) < sizes.a && Reach(geometry, kB) < sizes.b,
          "the geometry reaches beyond an operand");
  Require(Reach(geometry, kOut) < sizes.out, "the geometry reaches beyond the result");
  Require(grid.blocks > 0 && geometry.chunks > 0 && grid.blocks % geometry.chunks == 0,
          "the geometry is for another number of blocks");
  bool is_split = geometry.chunks > 1;
  Require(grid.adding_blocks == (is_split ? sizes.out_elements : 0) &&
              (!is_split || sizes.workspace / geometry.chunks >= sizes.out),
          "the workspace does not match the partial sums");
}

}  // namespace

void ValidateGeometry(std::string_view bytes, const Launch::Grid& grid,
                      const BufferSizes& sizes) {
  // The geometries of the two families of kernels differ in length.
  (bytes.size() == sizeof(Fibres) ? ValidateDirect : ValidateTiled)(bytes, grid, sizes);
}

}  // namespace jax_cutensor
