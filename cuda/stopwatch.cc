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
  void operator()(CUgraph graph) const {
    WarnOnFailure([&] { GetDriver().DestroyGraph(graph); });
  }
  void operator()(CUgraphExec executable) const {
    WarnOnFailure([&] { GetDriver().DestroyExecutable(executable); });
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

// The graph of what `enqueue` puts on the stream, ready to launch.
template <typename Enqueue>
std::unique_ptr<CUgraphExec_st, Release> Capture(CUstream stream, Enqueue enqueue) {
  const Driver& driver = GetDriver();
  CUgraph graph = nullptr;
  driver.BeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED);
  try {
    enqueue();
  } catch (...) {
    driver.EndCapture.unchecked(stream, &graph);
    if (graph) Release()(graph);
    throw;
  }
  driver.EndCapture(stream, &graph);
  std::unique_ptr<CUgraph_st, Release> owner(graph);
  CUgraphExec executable;
  driver.InstantiateGraph(&executable, graph, /*flags=*/0);
  return std::unique_ptr<CUgraphExec_st, Release>(executable);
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

void Copy(const ActiveDevice&, CUdeviceptr to, CUdeviceptr from, uint64_t bytes) {
  auto stream = NewStream();
  GetDriver().CopyWithinDevice(to, from, bytes, stream.get());
  GetDriver().SynchronizeStream(stream.get());
}

double Milliseconds(const ActiveDevice& device, const Work& work, const Memory& memory,
                    int runs) {
  const Driver& driver = GetDriver();
  auto start = NewEvent(), stop = NewEvent();
  std::unique_ptr<CUgraphExec_st, Release> graph;
  auto stream = NewStream();
  auto enqueue = [&] {
    for (int run = 0; run < runs; ++run) work.Run(device, memory, stream.get());
  };
  if (runs > 1) {
    graph = Capture(stream.get(), enqueue);
    // This launch uploads the graph, and keeps the GPU busy while the next is made.
    driver.LaunchGraph(graph.get(), stream.get());
  }
  driver.RecordEvent(start.get(), stream.get());
  graph ? driver.LaunchGraph(graph.get(), stream.get()) : enqueue();
  driver.RecordEvent(stop.get(), stream.get());
  driver.SynchronizeStream(stream.get());
  float elapsed;
  driver.ElapsedTime(&elapsed, start.get(), stop.get());
  return static_cast<double>(elapsed) / runs;
}

}  // namespace jax_cutensor
