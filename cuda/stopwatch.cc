#include "stopwatch.h"

#include <algorithm>
#include <memory>

namespace jax_cutensor {
namespace {

struct Release {
  // Waits first, so that after an error too the caller may free its memory.
  void operator()(CUstream stream) const {
    WarnOnFailure([&] { GetDriver().SynchronizeStream(stream); });
    WarnOnFailure([&] { GetDriver().DestroyStream(stream); });
  }
  void operator()(CUevent event) const {
    WarnOnFailure([&] { GetDriver().DestroyEvent(event); });
  }
};

// It does not block, so it cannot disturb a graph that another thread is capturing.
std::unique_ptr<CUstream_st, Release> NewStream() {
  CUstream stream;
  GetDriver().CreateStream(&stream, CU_STREAM_NON_BLOCKING);
  return std::unique_ptr<CUstream_st, Release>(stream);
}

std::unique_ptr<CUevent_st, Release> NewEvent() {
  CUevent event;
  GetDriver().CreateEvent(&event, CU_EVENT_DEFAULT);
  return std::unique_ptr<CUevent_st, Release>(event);
}

}  // namespace

void Fill(const ActiveDevice&, CUdeviceptr data, uint64_t bytes,
          std::string_view pattern) {
  auto stream = NewStream();
  uint64_t filled = std::min<uint64_t>(bytes, pattern.size());
  GetDriver().CopyToDevice(data, pattern.data(), filled, stream.get());
  for (; filled > 0 && filled < bytes; filled *= 2) {
    GetDriver().CopyWithinDevice(data + filled, data, std::min(filled, bytes - filled),
                                 stream.get());
  }
  GetDriver().SynchronizeStream(stream.get());
}

double Milliseconds(const ActiveDevice& device, const Work& work, const Memory& memory,
                    int runs) {
  const Driver& driver = GetDriver();
  auto start = NewEvent(), stop = NewEvent();
  auto stream = NewStream();
  driver.RecordEvent(start.get(), stream.get());
  for (int run = 0; run < runs; ++run) work.Run(device, memory, stream.get());
  driver.RecordEvent(stop.get(), stream.get());
  driver.SynchronizeStream(stream.get());
  float elapsed;
  driver.ElapsedTime(&elapsed, start.get(), stop.get());
  return static_cast<double>(elapsed) / runs;
}

}  // namespace jax_cutensor
