// The SVDs of all the sectors of a tensor, whatever their shapes, by Jacobi's method.
//
// Each matrix A is stacked on an identity, and its columns are rotated in pairs until
// they are orthogonal. That leaves U S above V. A warp takes one pair at a time, and
// many thread blocks share a sector. The gauge is that of _factorise/gauge.py.

#include "sectors.cuh"

// A *task* rotates each of so many columns with each of as many others.
constexpr int kGroup = COLUMNS_AT_ONCE, kThreads = kGroup * kTeam;
// With no QR before it, the method takes up to about 50 sweeps if the values fall far.
constexpr uint32_t kMostSectorSweeps = 200;
constexpr int kLargestMultiplet = 16;

inline Real BlockSum(Real value) {
  __shared__ Real of_teams[kGroup];
  value = TeamSum(value);
  if (Lane() == 0) of_teams[Team()] = value;
  __syncthreads();
  Real sum = 0;
  for (Real each : of_teams) sum += each;
  __syncthreads();
  return sum;
}

// A fixed number from -1 to 1 for each place.
inline Real Noise(uint32_t place) {
  uint32_t bits = (place + 1) * 0x9E3779B1;
  bits = (bits ^ bits >> 15) * 0x85EBCA77;
  bits = (bits ^ bits >> 15) * 0xC2B2AE3D;
  return Real(bits ^ bits >> 15) * Real(0x1p-31) - 1;
}

// Noise as small as rounding gives the matrix full rank, so that U is an isometry.
inline void Begin(Place sector) {
  int entries = sector.rows * sector.columns;
  Real peak = 0, squares = 0;
  for (int i = threadIdx.x; i < entries; i += kThreads) {
    peak = Larger(peak, Peak(sector.matrix[i]));
  }
  peak = BlockMax(peak);
  bool is_finite = peak <= kHuge;
  int exponent = is_finite ? ExponentOf(peak) : 0;
  for (int i = threadIdx.x; i < entries; i += kThreads) {
    squares += Square(Shifted(sector.matrix[i], -exponent));
  }
  Real level = 2 * kEps * sqrt(Larger(BlockSum(squares), Real(0.25)) / entries);
  if (threadIdx.x == 0) {
    Real sides = sqrt(Real(sector.rows)) + sqrt(Real(sector.columns));
    *sector.progress = {0, 0, is_finite, exponent,
                        is_finite ? level * sides : sqrt(Real(-1))};
  }
  ForEachEntry(sector.columns, sector.rows, [&](int j, int i) {
    int place = j * sector.rows + i;
    sector[j][i] =
        Shifted(sector.matrix[place], -exponent) + AsNumber(level * Noise(place));
  });
  ForEachEntry(sector.columns, sector.columns,
               [&](int j, int i) { sector[j][sector.rows + i] = AsNumber(i == j); });
}

// Makes two columns orthogonal in some of their rows, under a `weight` for each of
// those, and puts the longer first. It says whether they were far from that.
template <typename Weight>
inline bool Orthogonalise(Place sector, int one, int other, int first_row, int rows,
                          Weight weight) {
  constexpr int kAtOnce = 4;  // So many loads from each column are in flight together.
  Number *x = sector[one], *y = sector[other];
  Gram gram{};
#pragma unroll kAtOnce
  for (int i = Lane(); i < rows; i += kTeam) {
    Number a = x[first_row + i], b = y[first_row + i];
    Real w = weight(i);
    gram = gram + Gram{w * (Conj(a) * b), w * Square(a), w * Square(b)};
  }
  gram = TeamSum(gram).Normalised();
  bool is_oblique = gram.Exceeds(kRotated),
       is_swapped = gram.second > gram.first * (1 + kUnconverged);
  if (!is_oblique && !is_swapped) return false;

  Rotation rotation{};
  if (is_oblique) rotation = Rotation::For(gram.first, gram.second, gram.overlap);
  Number *to_first = is_swapped ? y : x, *to_second = is_swapped ? x : y;
#pragma unroll 1
  for (int start = Lane(); start < sector.height(); start += kAtOnce * kTeam) {
    Number a[kAtOnce], b[kAtOnce];
#pragma unroll
    for (int k = 0, i = start; k < kAtOnce; ++k, i += kTeam) {
      if (i < sector.height()) a[k] = x[i], b[k] = y[i];
    }
#pragma unroll
    for (int k = 0, i = start; k < kAtOnce; ++k, i += kTeam) {
      if (i >= sector.height()) break;
      rotation.Apply(a[k], b[k]);
      to_first[i] = a[k], to_second[i] = b[k];
    }
  }
  return is_swapped || gram.Exceeds(kUnconverged);
}

// Two groups, or the columns within one, in steps whose pairs do not meet.
inline bool TakeTask(Place sector, int group, int other_group) {
  bool is_far = false;
#pragma unroll 1
  for (int step = 0; step < kGroup; ++step) {
    int one = group * kGroup + Team();
    int other = other_group * kGroup + (step + kGroup - Team()) % kGroup;
    if (one < other && other < sector.columns) {
      is_far |= Orthogonalise(sector, one, other, 0, sector.rows,
                              [](int) { return Real(1); });
    }
    __syncthreads();
  }
  return BlockMax(is_far) > 0;
}

// In round r, the groups whose numbers sum to r meet. A thread block takes the next
// task, and waits for the rounds before it. Those have all been taken by blocks that
// are running, so it never waits for one that has yet to start.
inline void Rotate(Place sector) {
  __shared__ uint32_t task, sweeps;
  Progress& progress = *sector.progress;
  const uint32_t groups = (sector.columns + kGroup - 1) / kGroup,
                 tasks = groups / 2 + 1;
  for (bool goes_on = true; goes_on;) {
    __syncthreads();
    if (threadIdx.x == 0) {
      task = atomicAdd(&progress.taken, 1);
      AwaitCount(progress.done, task - task % tasks);
      sweeps = atomicAdd(&progress.sweeps, 0);
    }
    __syncthreads();
    const uint32_t round = task / tasks % groups, sweep = task / tasks / groups;
    goes_on = sweep < min(sweeps, kMostSectorSweeps);
    // The two numbers lie either side of half their sum, around a circle.
    const uint32_t distance = task % tasks, one = ((round + 1) / 2 + distance) % groups;
    const uint32_t other = (round / 2 + groups - distance) % groups;
    const bool is_task = goes_on && 2 * distance + round % 2 <= groups;
    const uint32_t lower = min(one, other);
    bool is_far = is_task && TakeTask(sector, lower, one + other - lower);
    if (threadIdx.x == 0) {
      if (is_far) atomicMax(&progress.sweeps, sweep + 2);
      __threadfence();
      atomicAdd(&progress.done, 1);
    }
  }
}

// Finds the values, which are still scaled, and gives the vectors unit length.
inline void Normalise(Place sector) {
  for (int j = Team(); j < sector.columns; j += Teams()) {
    Real above = sqrt(SquaredLength(sector[j], sector.rows));
    Real below = sqrt(SquaredLength(sector[j] + sector.rows, sector.columns));
    for (int i = Lane(); i < sector.height(); i += kTeam) {
      sector[j][i] = (1 / (i < sector.rows ? above : below)) * sector[j][i];
    }
    Real value = above / below;
    if (Lane() == 0) sector.values[j] = value > sector.progress->noise ? value : 0;
  }
  __syncthreads();
  // Rounding may have left nearly equal values out of order.
  for (int j = 1; threadIdx.x == 0 && j < sector.columns; ++j) {
    sector.values[j] = -Larger(-sector.values[j], -sector.values[j - 1]);
  }
  __syncthreads();
}

// Gives each multiplet the basis that diagonalises a function of the left factor's
// rows.
inline void FixMultiplets(Place sector, int first_row, int rows) {
  const Real* values = sector.values;
  const Real noise = 16 * kEps * values[0], splitting = pow(kEps, Real(0.8));
  auto are_equal = [&](Real larger, Real smaller) {
    return larger - smaller <= noise + splitting * larger;
  };
  // The longest column comes first, so the weights fall as the heights rise.
  const Real pi = 3.141592653589793, top = sqrt(rows + pi);
  auto weight = [&](int i) { return top - sqrt(i + pi); };
  for (int first = Team(); first < sector.columns; first += Teams()) {
    if (first > 0 && are_equal(values[first - 1], values[first])) continue;
    int end = first + 1;
    while (end < sector.columns && are_equal(values[end - 1], values[end])) ++end;
    bool goes_on = end - first <= kLargestMultiplet &&
                   are_equal(values[first], values[end - 1]) &&
                   !are_equal(values[end - 1], 0);
    for (int sweep = 0; goes_on && sweep < kMostSweeps; ++sweep) {
      goes_on = false;
      for (int one = first; one < end; ++one) {
        for (int other = one + 1; other < end; ++other) {
          goes_on |= Orthogonalise(sector, one, other, first_row, rows, weight);
          __syncwarp();
        }
      }
    }
  }
  __syncthreads();
}

// The factor that makes the first of a vector's largest entries positive.
inline Number PhaseOf(const Number* vector, int rows) {
  Real largest = 0;
  for (int i = Lane(); i < rows; i += kTeam)
    largest = Larger(largest, Square(vector[i]));
  largest = TeamMax(largest);
  int pivot = Lane();
  while (pivot < rows && Square(vector[pivot]) < Real(0.99 * 0.99) * largest)
    pivot += kTeam;
  Number entry = vector[min(int(-TeamMax(-Real(pivot))), rows - 1)];
  __syncwarp();
  return (1 / sqrt(Square(entry))) * Conj(entry);
}

// Leaves U above the conjugate of V, each times its power of the values.
inline void Finish(Place sector, const double (&powers)[2]) {
  const Progress progress = *sector.progress;
  // A spoilt table may give a sector no job, and then no task of it is done.
  if (!(progress.noise >= 0) || !progress.done || progress.sweeps > kMostSectorSweeps) {
    FillWithNan(sector.factors, sector.height() * sector.columns);
    return FillWithNan(sector.values, sector.columns);
  }
  const int first_row = sector.is_transposed ? sector.rows : 0;
  const int rows = sector.is_transposed ? sector.columns : sector.rows;
  Normalise(sector);
  FixMultiplets(sector, first_row, rows);
  for (int j = Team(); j < sector.columns; j += Teams()) {
    const Real value = Shifted(sector.values[j], progress.exponent);
    const Number phase = PhaseOf(sector[j] + first_row, rows);
    auto factor = [&](double power) {
      return Real(value == 0 && power != 0 ? 0 : pow(double{value}, power)) * phase;
    };
    const Number above = factor(powers[sector.is_transposed]);
    const Number below = factor(powers[!sector.is_transposed]);
    Number *u = sector[j], *v = u + sector.rows;
    for (int i = Lane(); i < sector.rows; i += kTeam) u[i] = above * u[i];
    for (int i = Lane(); i < sector.columns; i += kTeam) v[i] = Conj(below * v[i]);
    if (Lane() == 0) sector.values[j] = value;
  }
  __syncthreads();
}

#define KERNEL(name)                                                          \
  extern "C" __global__ void __launch_bounds__(kThreads)                      \
      name(const char* matrices, const char*, char* factors, char* workspace, \
           const __grid_constant__ Operands operands)

KERNEL(clear) {
  uint32_t bits =
      Sectors(matrices, factors, workspace, operands).AllFit() ? 0 : kNanBits;
  FillOverGrid(factors, operands.out_bytes, 0, bits);
  FillOverGrid(workspace, operands.workspace_bytes, 0, bits);
}

KERNEL(begin) {
  Sectors(matrices, factors, workspace, operands).ForEachSector([](Place x) {
    Begin(x);
  });
}

KERNEL(rotate) {
  Sectors(matrices, factors, workspace, operands).ForEachJob([](Place x) {
    Rotate(x);
  });
}

KERNEL(finish) {
  Sectors sectors(matrices, factors, workspace, operands);
  sectors.ForEachSector([&](Place x) { Finish(x, sectors.header().powers); });
}
