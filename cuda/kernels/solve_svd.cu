// The thin SVD of each small matrix of a batch, by the one-sided Jacobi method.
//
// A pivoted QR comes first, A = Q X†, which leaves few sweeps to do and keeps the
// digits of small values. Rotations W then make the columns of X orthogonal, X W = V S,
// and so A = (Q W) S V†. A wide matrix is factorised as its adjoint.

#include "householder.cuh"
#include "jacobi.cuh"

// Makes two columns of x orthogonal, and says whether they were far from it.
inline bool Orthogonalise(Matrix x, Matrix q, Match match, bool is_played) {
  Number *first = x[match.first], *second = x[match.second];
  Gram gram{};
  for (int i = Lane(); is_played && i < x.rows; i += kTeam) {
    gram = gram + Gram{Conj(first[i]) * second[i], Square(first[i]), Square(second[i])};
  }
  gram = TeamSum(gram);
  if (!is_played) return false;
  gram = gram.Normalised();
  if (!gram.Exceeds(kRotated)) return false;

  Rotation rotation = Rotation::For(gram.first, gram.second, gram.overlap);
  for (int i = Lane(); i < x.rows; i += kTeam) rotation.Apply(first[i], second[i]);
  first = q[match.first], second = q[match.second];
  for (int i = Lane(); i < q.rows; i += kTeam) rotation.Apply(first[i], second[i]);
  return gram.Exceeds(kUnconverged);
}

inline void Sweep(Matrix x, Matrix q) {
  int players = x.columns + x.columns % 2;
  bool goes_on = true;
  for (int sweep = 0; goes_on && sweep < kMostSweeps; ++sweep) {
    goes_on = false;
    for (int round = 0; round < players - 1; ++round) {
      InTeams(players / 2, [&](int table, bool is_busy) {
        Match match = Match::Of(players, round, table);
        goes_on |= Orthogonalise(x, q, match, is_busy && match.second < x.columns);
      });
      __syncthreads();
    }
    goes_on = BlockMax(goes_on) > 0;
  }
}

// Each matrix of `rights` holds V†, and then one more row that begins with the values.
extern "C" __global__ void __launch_bounds__(kMostThreads)
    solve(const char* matrices, const char*, char* lefts, char* rights,
          const __grid_constant__ Geometry geometry) {
  __shared__ Reflection reflections[kLongestBond];
  __shared__ Real keys[kLongestBond], x_scales[kLongestBond], q_scales[kLongestBond];
  __shared__ int order[kLongestBond];
  int rows = geometry.rows, columns = geometry.columns, bond = min(rows, columns);
  bool is_tall = rows >= columns;
  const Number* given = OfThisBlock<Number>(matrices, rows * columns);
  Number* left = OfThisBlock<Number>(lefts, rows * bond);
  Number* right = OfThisBlock<Number>(rights, (bond + 1) * columns);
  Matrix a{reinterpret_cast<Number*>(DynamicSharedMemory()), rows + columns - bond,
           bond};
  Matrix q{a.end(), a.rows, bond}, x{q.end(), bond, bond};

  Real peak = Load(a, [&](int i, int j) {
    return is_tall ? given[i * columns + j] : Conj(given[j * columns + i]);
  });
  if (peak > kHuge) {
    FillWithNan(left, rows * bond), FillWithNan(right, (bond + 1) * columns);
    return;
  }
  int exponent = ExponentOf(peak);
  Scale(a, -exponent);

  // A negligible row of R becomes a small multiple of a unit vector. Its column of x
  // then has a direction, so that V is unitary even if the matrix is singular.
  Triangularise<true>(
      a, bond, reflections,
      [&](int i, int j, Number entry, bool is_pivot, bool is_negligible) {
        x[i][j] = is_negligible ? AsNumber(is_pivot * kNegligible) : Conj(entry);
      });
  FormQ(a, reflections, q);
  Sweep(x, q);

  InTeams(bond, [&](int j, bool is_busy) {
    Real of_x = sqrt(SquaredLength(x[j], x.rows));
    Real of_q = sqrt(SquaredLength(q[j], q.rows));
    if (!is_busy || Lane() > 0) return;
    keys[j] = -of_x / of_q, x_scales[j] = 1 / of_x, q_scales[j] = 1 / of_q;
  });
  Sort(keys, bond, order);
  auto vector = [&](bool is_of_q, int place, int i) {
    int j = order[place];
    return is_of_q ? q_scales[j] * q[j][i] : x_scales[j] * x[j][i];
  };
  ForEachEntry(rows, bond,
               [&](int i, int j) { left[i * bond + j] = vector(is_tall, j, i); });
  ForEachEntry(bond, columns, [&](int j, int i) {
    right[j * columns + i] = Conj(vector(!is_tall, j, i));
  });
#pragma unroll 1
  for (int j = threadIdx.x; j < columns; j += blockDim.x) {
    Real value = j < bond ? -keys[order[j]] : 0;
    right[bond * columns + j] = {value > 2 * kNegligible ? Shifted(value, exponent)
                                                         : 0};
  }
}
