// Spoils the tables of the block-sparse calls. A spoilt table may still be a sound one,
// so a run may end in an error, in NaNs or in numbers, but never outside its buffers.

#include <algorithm>
#include <cmath>
#include <functional>
#include <random>

#include "block_pair.h"
#include "checks.h"

namespace sanitizers {
namespace {

using Site = std::function<std::unique_ptr<CallSite>(const Words&)>;

bool IsCaught(const Site& site, const Words& table, Buffers buffers) {
  return !site(table)->Run(0, buffers, false).empty() ||
         std::ranges::any_of(buffers.out.values,
                             [](double x) { return std::isnan(x); });
}

Buffers Result(const Site& site, const Words& table, Buffers buffers) {
  std::string error = site(table)->Run(0, buffers, false);
  Expect(error.empty(), error);
  return buffers;
}

void SpoilWords(const Site& site, const Words& table, const Buffers& buffers) {
  Expect(!IsCaught(site, table, buffers), "a sound table was refused");
  auto spoil = [](int32_t& word, size_t way) {
    auto bits = static_cast<uint32_t>(word);
    uint32_t values[] = {0, ~0u, bits + 1, bits - 1, INT32_MAX, bits ^ 1u << 31};
    word = static_cast<int32_t>(values[way]);
  };
  constexpr size_t kWays = 6;
  for (size_t i = 0; i < table.size() * kWays; ++i) {
    Words spoilt = table;
    spoil(spoilt[i / kWays], i % kWays);
    if (spoilt != table) IsCaught(site, spoilt, buffers);
  }
  // One fault can hide another from its check.
  std::mt19937 random(0);
  for (size_t trial = 0; trial < table.size(); ++trial) {
    Words spoilt = table;
    for (int i = 0; i < 2; ++i) {
      int32_t& word = spoilt[random() % table.size()];
      spoil(word, random() % kWays);
    }
    IsCaught(site, spoilt, buffers);
  }
}

// The table must need its last word, and each of the `roles` its last number.
void Shorten(const Site& site, const Words& table, const Buffers& buffers,
             std::initializer_list<Buffer Buffers::*> roles = {
                 &Buffers::lhs, &Buffers::rhs, &Buffers::out}) {
  for (auto end = table.begin(); end != table.end(); ++end) {
    Expect(IsCaught(site, {table.begin(), end}, buffers),
           "a truncated table was taken");
  }
  for (auto role : roles) {
    size_t size = (buffers.*role).values.size();
    for (size_t shorter : {size_t{1}, size / 2, size - 1}) {
      Buffers few = buffers;
      few.*role = Filled(shorter, 1);
      Expect(IsCaught(site, table, few), "a short buffer was taken");
    }
  }
}

void SpoilAttributes() {
  BlockPair pair(3, 3, 3, false);
  Lists lists = pair.lists;
  auto& [lhs, rhs, out] = lists.tensors;
  for (Words* list : {&lhs.modes, &lhs.extents, &rhs.modes, &rhs.extents, &out.modes,
                      &out.extents, &lists.products, &lists.order}) {
    const Words sound = *list;
    Site site = [&](const Words& words) {
      return *list = words, WithAttributes(lists);
    };
    SpoilWords(site, sound, pair.NewBuffers());
    for (auto end = sound.begin(); end != sound.end(); ++end) {
      bool is_sound = list == &lists.products && (end - sound.begin()) % 3 == 0;
      Expect(IsCaught(site, {sound.begin(), end}, pair.NewBuffers()) != is_sound,
             "a truncated list was misjudged");
    }
    Expect(Result(site, sound, pair.NewBuffers()).out.values == pair.Product(),
           "the product from attributes is wrong");
  }
}

void SpoilHostTables() {
  ThreadPool pool;
  Site site = [&](const Words& words) { return OnHost(words, pool); };
  for (bool is_placed : {false, true}) {
    BlockPair pair(3, 3, 3, is_placed);
    SpoilWords(site, pair.lists.Joined(), pair.NewBuffers());
    Shorten(site, pair.lists.Joined(), pair.NewBuffers());
  }
}

void SpoilOperandTables() {
  BlockPair pair(3, 3, 3, true);
  for (const Image* image : {&kOperators, &kSums, &kProducts}) {
    Site site = [&](const Words& words) { return WithOperand(words, *image); };
    Words table = LayOut(pair.lists, pair.sizes, *image);
    Buffers buffers = pair.NewBuffers();
    if (image == &kOperators) {  // The others need barriers to get their sums right.
      Expect(Result(site, table, buffers).out.values == pair.Product(),
             "the product from an operand is wrong");
    }
    if (image == &kSums) {
      // The header says where the parts start and end. The verdict follows their sums.
      uint64_t parts = table[10] - table[8];
      buffers = pair.NewBuffers(parts * image->tiling.rows * image->tiling.columns + 2);
      Shorten(site, table, buffers, {&Buffers::workspace});
    } else {
      Shorten(site, table, buffers);
    }
    SpoilWords(site, table, buffers);
  }
}

void SpoilSectors() {
  Site site = [](const Words& words) { return WithOperand(words, kSectors); };
  // The values follow a record of four doubles for each sector.
  Words table = {2, 3, 0, 0, 0, 0};  // The sectors, the jobs, and two powers.
  table.insert(table.end(), {0, 0, 8, 2, 1, false});
  table.insert(table.end(), {2, 3, 9, 3, 2, true});
  table.insert(table.end(), {1, 1, 0});
  Buffers buffers{
      {{8}, {3, 4, 1, 2, 2, 4, 2, -4}}, Filled(1, 0), Filled(13, 0), Filled(11, 0)};
  std::vector<double> values = Result(site, table, buffers).workspace.values;
  Expect(std::hypot(values[8] - 5, values[9] - 6, values[10] - 3) < 1e-12,
         "the singular values are wrong");
  for (auto [word, value] : {std::pair{20, 1}, {9, 1 << 20}}) {
    Words spoilt = table;
    spoilt[word] = value;  // The first sector has no job, or does not fit.
    Expect(std::isnan(Result(site, spoilt, buffers).workspace.values[8]),
           "a sector that was not factorised has a value");
  }
  SpoilWords(site, table, buffers);
  Shorten(site, table, buffers, {&Buffers::lhs, &Buffers::out, &Buffers::workspace});
}

}  // namespace

void SpoiltTablesStayWithinTheirBuffers() {
  SpoilAttributes();
  SpoilHostTables();
  SpoilOperandTables();
  SpoilSectors();
}

}  // namespace sanitizers
