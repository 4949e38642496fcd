// What the solvers share: one block of threads, and one small matrix in shared memory.
//
// The block is divided into teams, each of which works on one column or on one pair. A
// lane of a team always has the same rows, so it needs no barrier to read what it
// wrote. The macros are the fields of `Variant` in
// jax_cutensor/_algorithms/solvers/one_block.py.

#pragma once

#include "numbers.cuh"

using Real = REAL;

struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};

inline Complex operator+(Complex x, Complex y) { return {x.re + y.re, x.im + y.im}; }
inline Complex operator-(Complex x, Complex y) { return {x.re - y.re, x.im - y.im}; }
inline Complex operator*(Real x, Complex y) { return {x * y.re, x * y.im}; }
inline Complex operator*(Complex x, Complex y) {
  return {x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re};
}

inline Real Conj(Real x) { return x; }
inline Real RealPart(Real x) { return x; }
inline Real Square(Real x) { return x * x; }
inline Real Shifted(Real x, int exponent) { return ldexp(x, exponent); }
inline Complex Conj(Complex x) { return {x.re, -x.im}; }
inline Real RealPart(Complex x) { return x.re; }
inline Real Square(Complex x) { return x.re * x.re + x.im * x.im; }
inline Complex Shifted(Complex x, int exponent) {
  return {Shifted(x.re, exponent), Shifted(x.im, exponent)};
}

using Number = If<IS_COMPLEX, Complex, Real>;

// `Number{x}` would do, but in a loop's `?:` NVRTC 13.0 has left its imaginary part
// unset.
template <typename T = Number>
inline T AsNumber(Real x) {
  if constexpr (sizeof(T) == sizeof(Real)) {
    return x;
  } else {
    return {x, 0};
  }
}

constexpr bool kIsWide = sizeof(Real) == 8;
constexpr Real kEps = kIsWide ? 0x1p-52 : 0x1p-23;
constexpr Real kHuge = kIsWide ? 0x1.fffffffffffffp1023 : 0x1.fffffep127;
constexpr int kTeam = TEAM, kMostThreads = 512, kLongestBond = 128;

inline Real Larger(Real x, Real y) { return x > y ? x : y; }

// The size of the largest part. A NaN counts as infinite, so that a maximum keeps it.
inline Real Peak(Real x) { return x == x ? Larger(x, -x) : 2 * Larger(x, kHuge); }
inline Real Peak(Complex x) { return Larger(Peak(x.re), Peak(x.im)); }

// The power of two that brings a finite peak just below 1.
inline int ExponentOf(Real peak) {
  int exponent;
  frexp(peak, &exponent);
  return exponent;
}

// The kernel's fifth argument. The shim reads it from the buffers.
struct Geometry {
  int rows, columns;
};

// Columns lie an odd number of entries apart, so that a row spans all the banks.
struct Matrix {
  Number* operator[](int column) const { return entries + column * (rows | 1); }
  Number* end() const { return (*this)[columns]; }

  Number* entries;
  int rows, columns;
};

inline int Lane() { return int(threadIdx.x) % kTeam; }
inline int Team() { return int(threadIdx.x) / kTeam; }
inline int Teams() { return int(blockDim.x) / kTeam; }

// Gives each team its items in turn. A warp's teams must exchange together, so a team
// that has none left repeats the last, and is told that it is idle.
template <typename Job>
inline void InTeams(int count, Job job) {
#pragma unroll 1
  for (int first = 0; first + (Team() & ~1) < count; first += Teams()) {
    int item = first + Team();
    job(item < count ? item : count - 1, item < count);
  }
}

// Visits a row-major array, so that a team's accesses are adjacent.
template <typename Job>
inline void ForEachEntry(int rows, int columns, Job job) {
#pragma unroll 1
  for (int row = Team(); row < rows; row += Teams()) {
#pragma unroll 1
    for (int column = Lane(); column < columns; column += kTeam) job(row, column);
  }
}

// Every lane gets the same bits, since each step is symmetric.
template <typename T, typename Combine>
inline T OverTeam(T value, Combine combine) {
#pragma unroll
  for (int distance = kTeam / 2; distance > 0; distance /= 2) {
    struct Bits {
      uint32_t items[sizeof(T) / 4];
    };
    Bits bits = Reinterpret<Bits>(value);
    ExchangeWithLane(bits.items, distance);
    value = combine(value, Reinterpret<T>(bits));
  }
  return value;
}

template <typename T>
inline T TeamSum(T value) {
  return OverTeam(value, [](T x, T y) { return x + y; });
}

inline Real TeamMax(Real value) {
  return OverTeam(value, [](Real x, Real y) { return Larger(x, y); });
}

// This is also a barrier.
inline Real BlockMax(Real value) {
  __shared__ Real of_teams[kMostThreads / kTeam];
  value = TeamMax(value);
  if (Lane() == 0) of_teams[Team()] = value;
  __syncthreads();
  for (int team = Lane(); team < Teams(); team += kTeam) {
    value = Larger(value, of_teams[team]);
  }
  __syncthreads();
  return TeamMax(value);
}

inline Real SquaredLength(const Number* column, int rows) {
  Real sum = 0;
  for (int i = Lane(); i < rows; i += kTeam) sum += Square(column[i]);
  return TeamSum(sum);
}

// Fills `matrix` with `entry(row, column)`, and returns the peak. This is a barrier.
template <typename Entry>
inline Real Load(Matrix matrix, Entry entry) {
  Real peak = 0;
  ForEachEntry(matrix.rows, matrix.columns, [&](int i, int j) {
    peak = Larger(peak, Peak(matrix[j][i] = entry(i, j)));
  });
  return BlockMax(peak);
}

// This is a barrier.
inline void Scale(Matrix matrix, int exponent) {
  ForEachEntry(matrix.columns, matrix.rows,
               [&](int j, int i) { matrix[j][i] = Shifted(matrix[j][i], exponent); });
  __syncthreads();
}

template <typename T>
inline void FillWithNan(T* results, int count) {
  auto* parts = reinterpret_cast<Real*>(results);
  count *= int(sizeof(T) / sizeof(Real));
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x) parts[i] = sqrt(Real(-1));
}

// Lists the indices of `keys` in ascending order of those. Both ends are barriers.
inline void Sort(const Real* keys, int count, int* order) {
  __syncthreads();
#pragma unroll 1
  for (int j = threadIdx.x; j < count; j += blockDim.x) {
    int place = 0;
    for (int k = 0; k < count; ++k) {
      place += keys[k] < keys[j] || (k < j && !(keys[j] < keys[k]));
    }
    order[place] = j;
  }
  __syncthreads();
}

// This block's matrix in a row-major batch.
template <typename T>
inline T* OfThisBlock(const char* batch, int entries) {
  return reinterpret_cast<T*>(const_cast<char*>(batch)) +
         uint64_t{blockIdx.x} * entries;
}
