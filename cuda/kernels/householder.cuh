// The QR factorisation by Householder's reflections, with a positive diagonal.

#pragma once

#include "matrices.cuh"

// Beside entries near 1, a column this short is not reflected. The squares of shorter
// ones would lose digits, in a reflection or in the rotations of an SVD.
constexpr Real kNegligible = kIsWide ? 0x1p-300 : 0x1p-36;

// I - weight v v†, where v is `head` followed by the rest of a column of the matrix.
struct Reflection {
  Number head, phase;  // It maps the column to `phase` times its length.
  Real weight;
  int column;
};

struct Products {
  Products operator+(Products other) const {
    return {overlap + other.overlap, square + other.square};
  }

  Number overlap;
  Real square;
};

inline Reflection Reflecting(int column, Number first, Real rest, Real length) {
  Real size = sqrt(Square(first));
  Number phase = size > kEps * kNegligible ? (1 / size) * first : AsNumber(1);
  if (length < kNegligible) return {Number{}, phase, 0, column};
  Number head = first + length * phase;
  return {head, Real(-1) * phase, 2 / (Square(head) + rest), column};
}

// The longest column that is left. Those that are done have a negative length.
inline int Longest(const Real* lengths, int count) {
  Real best = -1, place = -1;
  for (int j = Lane(); j < count; j += kTeam) best = Larger(best, lengths[j]);
  best = TeamMax(best);
  for (int j = Lane(); j < count; j += kTeam) place = lengths[j] == best ? j : place;
  return int(TeamMax(place));
}

// Calls `store(row, column, entry, is_pivot, is_negligible)` for each entry of R, whose
// columns keep their places. The matrix is left with the reflections' vectors.
template <bool kPivots, typename Store>
inline void Triangularise(Matrix a, int steps, Reflection* reflections, Store store) {
  // One step reads the first of these, while it writes the second for the next.
  __shared__ Real lengths[2][kPivots ? kLongestBond : 1];
  if constexpr (kPivots) {
    InTeams(a.columns, [&](int j, bool is_busy) {
      Real square = SquaredLength(a[j], a.rows);
      if (is_busy && Lane() == 0) lengths[0][j] = square;
    });
    __syncthreads();
  }
  for (int k = 0; k < steps; ++k) {
    int pivot = kPivots ? Longest(lengths[k % 2], a.columns) : k;
    const Number* x = a[pivot];
    int first = Lane() + (k + kTeam - Lane()) / kTeam * kTeam;  // It is below row k.
    InTeams(a.columns, [&](int j, bool is_busy) {
      bool is_left =
          is_busy && j != pivot && (kPivots ? lengths[k % 2][j] >= 0 : j > k);
      Number* y = a[is_left ? j : pivot];
      Products sums{};
      for (int i = first; i < a.rows; i += kTeam) {
        sums = sums + Products{Conj(x[i]) * y[i], Square(x[i])};
      }
      sums = TeamSum(sums);
      Real length = sqrt(Square(x[k]) + sums.square), square = 0;
      Reflection h = Reflecting(pivot, x[k], sums.square, length);
      Number share = h.weight * (Conj(h.head) * y[k] + sums.overlap);
      for (int i = first; is_left && i < a.rows; i += kTeam) {
        square += Square(y[i] = y[i] - share * x[i]);
      }
      if constexpr (kPivots) square = TeamSum(square);
      if (!is_busy || Lane() > 0) return;
      Number entry = is_left ? Conj(h.phase) * (y[k] - share * h.head) : Number{};
      store(k, j, j == pivot ? AsNumber(length) : entry, j == pivot, h.weight == 0);
      if constexpr (kPivots) lengths[1 - k % 2][j] = is_left ? square : -1;
      if (j == pivot) reflections[k] = h;
    });
    __syncthreads();
  }
}

// Each team builds a column of Q by itself. This ends with a barrier.
inline void FormQ(Matrix a, const Reflection* reflections, Matrix q) {
  InTeams(q.columns, [&](int j, bool is_busy) {
    Number* y = q[j];
    int rows = is_busy ? q.rows : 0;
    for (int i = Lane(); i < rows; i += kTeam) {
      y[i] = i == j ? reflections[j].phase : Number{};
    }
    // A warp's two teams take the same steps. One beyond a column's own changes
    // nothing.
    for (int k = min(j | 1, q.columns - 1); k >= 0; --k) {
      Reflection h = reflections[k];
      const Number* x = a[h.column];
      int first = Lane() + (k + kTeam - 1 - Lane()) / kTeam * kTeam;
      Number overlap{};
      for (int i = first; i < rows; i += kTeam) {
        overlap = overlap + Conj(i == k ? h.head : x[i]) * y[i];
      }
      Number share = h.weight * TeamSum(overlap);
      for (int i = first; i < rows; i += kTeam) {
        y[i] = y[i] - share * (i == k ? h.head : x[i]);
      }
    }
  });
  __syncthreads();
}
