// Jacobi's rotations, and an order in which many can be applied at once.

#pragma once

#include "matrices.cuh"

// Convergence is quadratic, and takes about ten.
constexpr int kMostSweeps = 60;

// Columns are rotated if the cosine of their angle exceeds the first, and another sweep
// follows if any exceeded the second. Rounding alone could exceed the first for ever.
constexpr Real kRotated = kEps, kUnconverged = 8 * kEps;

// The overlap of two columns, and their squared lengths.
struct Gram {
  Gram operator+(Gram other) const {
    return {overlap + other.overlap, first + other.first, second + other.second};
  }

  Gram Normalised() const {
    Real unit = 1 / Larger(first, second);
    return {unit * overlap, unit * first, unit * second};
  }

  bool Exceeds(Real cosine) const {
    return Square(overlap) > cosine * cosine * (first * second);
  }

  Number overlap;
  Real first, second;
};

// It diagonalises [[first, overlap], [conj(overlap), second]], and then the diagonal is
// (first - shift, second + shift).
struct Rotation {
  static Rotation For(Real first, Real second, Number overlap) {
    Real half = (second - first) / 2, root = sqrt(half * half + Square(overlap));
    Real inverse = 1 / (half < 0 ? half - root : half + root);
    Number tangent = inverse * overlap;
    Real secant = sqrt(1 + Square(tangent));
    Real scale = 1 / (secant * (1 + secant));
    return {(scale * (1 + secant)) * tangent, scale * Square(tangent),
            inverse * Square(overlap)};
  }

  // A cosine near 1 would be rounded, and the vectors' lengths would drift.
  void Apply(Number& x, Number& y) const {
    Number new_x = x - (Conj(sine) * y + versine * x);
    y = y + (sine * x - versine * y);
    x = new_x;
  }

  Rotation Conjugate() const { return {Conj(sine), versine, shift}; }

  Number sine;
  Real versine, shift;
};

// A round-robin tournament of an even number of players, of whom the last sits still.
struct Match {
  static Match Of(int players, int round, int table) {
    int circle = players - 1, first = round + table, second = round + circle - table;
    first -= first >= circle ? circle : 0;
    second -= second >= circle ? circle : 0;
    return {first, table == 0 ? circle : second};
  }

  int first, second;
};
