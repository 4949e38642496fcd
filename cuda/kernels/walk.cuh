// The tiles that one block visits, and where each lies.

#pragma once

#include "geometry.cuh"
#include "parameters.cuh"

struct Origin {
  uint64_t a, b, out;
  uint32_t first_term;  // Those before it were summed by the tile that this overlaps.
  bool ends_sum;
};

class Walk {
 public:
  static constexpr uint32_t kBatch = 32;  // Origins that are found at once.

  // `origins` is in shared memory. They may be read after the next barrier.
  Walk(const Geometry& geometry, Origin (&origins)[2 * kBatch])
      : geometry_(geometry), origins_(origins), chunk_(blockIdx.x / geometry.groups) {
    uint32_t units = (geometry.units - chunk_ - 1) / geometry.chunks + 1;
    steps_ = units * geometry.tiles_per_unit;
    Find(0);
  }

  uint32_t chunk() const { return chunk_; }
  uint32_t steps() const { return steps_; }
  const Origin& operator[](uint32_t step) const {
    return origins_[step % (2 * kBatch)];
  }

  // Call this at each step, once no thread still reads an earlier step's origin.
  void LookAhead(uint32_t step) {
    if (step % kBatch == 0) Find(step + kBatch);
  }

 private:
  void Find(uint32_t first) {
    uint32_t step = first + threadIdx.x;
    if (threadIdx.x < kBatch && step < steps_) {
      origins_[step % (2 * kBatch)] = OriginOf(step);
    }
  }

  Origin OriginOf(uint32_t step) const {
    uint32_t per_unit = geometry_.tiles_per_unit;
    uint32_t unit = blockIdx.x % geometry_.groups * geometry_.units + chunk_ +
                    step / per_unit * geometry_.chunks;
    uint32_t tile = unit * per_unit + step % per_unit;

    Origin origin = {};
    origin.ends_sum = kIsSplit ? step + 1 == steps_ : (step + 1) % per_unit == 0;
#pragma unroll 1
    for (uint32_t i = 0; i < geometry_.axis_count; ++i) {
      const Axis& axis = geometry_.axes[i];
      uint64_t wanted = uint64_t{tile % axis.tiles} * axis.step;
      uint64_t index = wanted < axis.last ? wanted : axis.last;
      origin.a += index * axis.a;
      origin.b += index * axis.b;
      origin.out += index * axis.out;
      origin.first_term += static_cast<uint32_t>(wanted - index) * axis.terms;
      tile /= axis.tiles;
    }
    return origin;
  }

  const Geometry& geometry_;
  Origin* origins_;
  uint32_t chunk_, steps_;
};
