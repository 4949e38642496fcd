// The eigenvalues and eigenvectors of each small Hermitian matrix of a batch, by the
// two-sided Jacobi method. Only the lower triangle is read.

#include "jacobi.cuh"

// A round's rotation for one pair, which is the identity if that needs none.
inline Rotation Annihilating(Matrix a, Match match) {
  Real first = RealPart(a[match.first][match.first]);
  Real second = RealPart(a[match.second][match.second]);
  Number overlap = a[match.second][match.first];
  // The matrix's largest entries are near 1.
  Real scale = Larger(Peak(first * second), 1 / Real(a.rows * a.rows));
  bool is_needed = Square(overlap) > kEps * kEps / 4 * scale;
  return is_needed ? Rotation::For(first, second, overlap) : Rotation{};
}

// Rotates the four entries that lie in one pair's rows and another's columns.
inline void Rotate(Matrix a, Match down, Match across, Rotation left, Rotation right) {
  Number *first = a[across.first], *second = a[across.second];
  Number top[] = {first[down.first], second[down.first]};
  Number bottom[] = {first[down.second], second[down.second]};
  if (down.first == across.first) {
    top[0] = {RealPart(top[0]) - left.shift};
    bottom[1] = {RealPart(bottom[1]) + left.shift};
    top[1] = bottom[0] = Number{};
  } else {
    right.Apply(top[0], top[1]), right.Apply(bottom[0], bottom[1]);
    left.Conjugate().Apply(top[0], bottom[0]),
        left.Conjugate().Apply(top[1], bottom[1]);
  }
  first[down.first] = top[0], second[down.first] = top[1];
  first[down.second] = bottom[0], second[down.second] = bottom[1];
}

inline void Sweep(Matrix a, Matrix v) {
  __shared__ Rotation rotations[kLongestBond / 2];
  int players = a.rows, tables = players / 2;
  // A thread serves one table in every round, and shares it with `mates - 1` others.
  int own = threadIdx.x % tables, seat = threadIdx.x / tables;
  int mates = blockDim.x / tables;
  bool goes_on = true;
  for (int sweep = 0; goes_on && sweep < kMostSweeps; ++sweep) {
    goes_on = false;
    for (int round = 0; round < players - 1; ++round) {
      Match match = Match::Of(players, round, own);
      if (seat == 0) rotations[own] = Annihilating(a, match);
      __syncthreads();
      Rotation rotation = rotations[own];
      goes_on |= rotation.shift != 0;
#pragma unroll 1
      for (int table = seat; seat < mates && table < tables; table += mates) {
        Rotate(a, match, Match::Of(players, round, table), rotation, rotations[table]);
      }
      if (seat < mates && rotation.shift != 0) {
        Number *first = v[match.first], *second = v[match.second];
#pragma unroll 1
        for (int i = seat; i < v.rows; i += mates) rotation.Apply(first[i], second[i]);
      }
      __syncthreads();
    }
    goes_on = BlockMax(goes_on) > 0;
  }
}

extern "C" __global__ void __launch_bounds__(kMostThreads)
    solve(const char* matrices, const char*, char* all_vectors, char* all_values,
          const __grid_constant__ Geometry geometry) {
  __shared__ Real keys[kLongestBond], scales[kLongestBond];
  __shared__ int order[kLongestBond];
  int side = geometry.rows, even = side + side % 2;
  const Number* given = OfThisBlock<Number>(matrices, side * side);
  Number* vectors = OfThisBlock<Number>(all_vectors, side * side);
  Real* values = OfThisBlock<Real>(all_values, side);
  // An odd side gains a row and a column of zeros, which no rotation changes.
  Matrix a{reinterpret_cast<Number*>(DynamicSharedMemory()), even, even};
  Matrix v{a.end(), side, even};

  Real peak = Load(a, [&](int i, int j) {
    if (i == side || j == side) return Number{};
    if (i == j) return AsNumber(RealPart(given[i * side + j]));
    return i > j ? given[i * side + j] : Conj(given[j * side + i]);
  });
  if (peak > kHuge) {
    FillWithNan(vectors, side * side), FillWithNan(values, side);
    return;
  }
  int exponent = ExponentOf(peak);
  ForEachEntry(even, side, [&](int j, int i) { v[j][i] = {Real(i == j)}; });
  Scale(a, -exponent);
  Sweep(a, v);

  InTeams(side, [&](int j, bool is_busy) {
    Real length = sqrt(SquaredLength(v[j], side));
    if (is_busy && Lane() == 0) keys[j] = RealPart(a[j][j]), scales[j] = 1 / length;
  });
  Sort(keys, side, order);
  ForEachEntry(side, side, [&](int i, int j) {
    vectors[i * side + j] = scales[order[j]] * v[order[j]][i];
  });
#pragma unroll 1
  for (int j = threadIdx.x; j < side; j += blockDim.x) {
    values[j] = Shifted(keys[order[j]], exponent);
  }
}
