// The table of sector_svd.cu, which sparse/_factorisations/jacobi.py lays out.

#pragma once

#include "jacobi.cuh"
#include "operands.cuh"

// It is followed by the sectors, and then by the number of a sector for each job.
struct Header {
  uint32_t sectors, jobs;
  double powers[2];  // Of the values, for the left factor and for the right one.
};

// A column-major matrix that is not wide, and where its results start. A column of the
// factors is a vector of the matrix's rows, and then one of its columns.
struct Sector {
  uint32_t matrix, factors, values, rows, columns;
  uint32_t is_transposed;  // Whether its rows are those of the right factor.
};

// The workspace has one for each sector, and then the values.
struct Progress {
  uint32_t taken, done;  // Both count tasks.
  uint32_t sweeps;       // So many are needed, as far as is known.
  int exponent;          // The matrix was divided by 2 to this power.
  double noise;  // What was added has about this norm. It is NaN if none could be.
  double unused;
};

// One sector, within the buffers.
struct Place {
  Number* operator[](int column) const { return factors + column * height(); }
  int height() const { return rows + columns; }

  const Number* matrix;
  Number* factors;
  Real* values;
  Progress* progress;
  int rows, columns;
  bool is_transposed;
};

// A thread block's view of the call. It gives out only places that fit the buffers.
class Sectors {
 public:
  Sectors(const char* matrices, char* factors, char* workspace,
          const Operands& operands)
      : matrices_(matrices),
        factors_(factors),
        workspace_(workspace),
        operands_(operands) {}

  const Header& header() const { return At<Header>(operands_.table); }

  template <typename Job>
  void ForEachSector(Job job) const {
    for (uint32_t i = blockIdx.x; FitsHeader() && i < header().sectors;
         i += gridDim.x) {
      if (Fits(i)) job(PlaceOf(i));
    }
  }

  template <typename Job>
  void ForEachJob(Job job) const {
    for (uint32_t i = blockIdx.x; FitsHeader() && i < header().jobs; i += gridDim.x) {
      uint32_t sector = jobs()[i];
      if (Fits(sector)) job(PlaceOf(sector));
    }
  }

  bool AllFit() const {
    bool all = FitsHeader();
    for (uint32_t i = 0; all && i < header().sectors; ++i) all = Fits(i);
    return all;
  }

 private:
  static constexpr uint64_t kLongestSide = 1 << 14;

  const Sector* sectors() const {
    return &At<Sector>(operands_.table + sizeof(Header));
  }
  const uint32_t* jobs() const {
    return reinterpret_cast<const uint32_t*>(sectors() + header().sectors);
  }
  uint64_t ProgressBytes() const { return header().sectors * sizeof(Progress); }

  bool FitsHeader() const {
    uint64_t bytes = sizeof(Header) + header().sectors * sizeof(Sector) +
                     header().jobs * sizeof(uint32_t);
    return bytes <= operands_.table_bytes &&
           ProgressBytes() <= operands_.workspace_bytes;
  }

  bool Fits(uint32_t number) const {
    if (number >= header().sectors) return false;
    const Sector& sector = sectors()[number];
    uint64_t rows = sector.rows, columns = sector.columns;
    return 0 < columns && columns <= rows && rows <= kLongestSide &&
           (sector.matrix + rows * columns) * sizeof(Number) <= operands_.a_bytes &&
           (sector.factors + (rows + columns) * columns) * sizeof(Number) <=
               operands_.out_bytes &&
           sector.values * sizeof(Real) >= ProgressBytes() &&
           (sector.values + columns) * sizeof(Real) <= operands_.workspace_bytes;
  }

  Place PlaceOf(uint32_t number) const {
    const Sector& sector = sectors()[number];
    return {reinterpret_cast<const Number*>(matrices_) + sector.matrix,
            reinterpret_cast<Number*>(factors_) + sector.factors,
            reinterpret_cast<Real*>(workspace_) + sector.values,
            reinterpret_cast<Progress*>(workspace_) + number,
            static_cast<int>(sector.rows),
            static_cast<int>(sector.columns),
            sector.is_transposed != 0};
  }

  const char* matrices_;
  char *factors_, *workspace_;
  const Operands& operands_;
};
