// Drives the CPU's product with helpers, on blocks that are larger than its tiles.

#include <thread>
#include <vector>

#include "block_pair.h"
#include "checks.h"

namespace sanitizers {
namespace {

void MultiplyByComplex(Buffer& buffer, double real, double imaginary) {
  std::vector<double> parts(2 * buffer.values.size());
  for (size_t i = 0; i < buffer.values.size(); ++i) {
    parts[2 * i] = real * buffer.values[i],
              parts[2 * i + 1] = imaginary * buffer.values[i];
  }
  buffer = {buffer.shape, parts, XLA_FFI_DataType_C128};
}

void ExpectProductOnHost(ThreadPool& pool, const BlockPair& pair, bool is_complex) {
  Buffers buffers = pair.NewBuffers();
  Buffer expected{{}, pair.Product()};
  if (is_complex) {
    MultiplyByComplex(buffers.lhs, 1, 2), MultiplyByComplex(buffers.rhs, 3, 1);
    MultiplyByComplex(buffers.out, 1, 1), MultiplyByComplex(expected, 1, 7);
  }
  std::string error = OnHost(pair.lists.Joined(), pool)->Run(0, buffers, false);
  Expect(error.empty(), error);
  Expect(buffers.out.values == expected.values, "the CPU's product is wrong");
}

}  // namespace

// The calls share the pool, so a helper may start after its caller's buffers are gone.
void HelpersShareTheHostsProduct() {
  ThreadPool pool;
  {
    std::jthread packed(
        [&] { ExpectProductOnHost(pool, {97, 98, 129, false}, false); });
    std::jthread placed([&] { ExpectProductOnHost(pool, {97, 98, 129, true}, false); });
    ExpectProductOnHost(pool, {97, 97, 30, true}, true);
  }
  Expect(pool.scheduled() > ThreadPool::kThreads,
         "the products asked for too little help");
}

}  // namespace sanitizers
