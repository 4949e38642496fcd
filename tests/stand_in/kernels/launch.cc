// Runs the kernels' grids on the host. The imitation driver looks these up by name.

#include <pthread.h>

#include SOURCE

#if ADDS
#define AND_ITS_ADDITION , Argument<Addition>(5)
#else
#define AND_ITS_ADDITION
#endif

namespace emulation {
namespace {

void (*kernel)();
void** arguments;

template <typename T>
T Argument(int index) {
  return *static_cast<T*>(arguments[index]);
}

void RunThread() {
  kernel();
  current->state = Fibre::kDone;
}

// Runs a warp's lanes in turn, until each has reached a barrier or its end.
bool Advance(uint32_t warp) {
  bool is_running = true, is_done = true;
  while (is_running) {
    is_running = false;
    for (uint32_t thread = warp * kWarp; thread < (warp + 1) * kWarp; ++thread) {
      current = &fibres[threadIdx.x = thread];
      if (current->state == Fibre::kRunnable)
        swapcontext(&scheduler, &current->context);
      is_running |= current->state == Fibre::kRunnable;
      is_done &= current->state != Fibre::kAtBarrier;
    }
  }
  return is_done;
}

void RunBlock(uint32_t threads) {
  for (uint32_t thread = 0; thread < threads; ++thread) {
    Fibre& fibre = fibres[thread];
    getcontext(&fibre.context);
    fibre.context.uc_stack = {fibre.stack, 0, sizeof(fibre.stack)};
    fibre.context.uc_link = &scheduler;
    makecontext(&fibre.context, RunThread, 0);
    fibre.copy_count = fibre.closed_groups = fibre.products = fibre.exchanges = 0;
  }
  for (bool is_done = false; !is_done;) {
    is_done = true;
    for (uint32_t thread = 0; thread < threads; ++thread) {
      fibres[thread].state = Fibre::kRunnable;
    }
    for (uint32_t warp = 0; warp < threads / kWarp; ++warp) is_done &= Advance(warp);
  }
}

void RunGrid(void (*body)(), uint32_t blocks, uint32_t threads, uint32_t shared_bytes,
             void** launch_arguments) {
  constexpr uint32_t kMargin = 1 << 16;  // To notice a write past the end.
  alignas(128) static char shared[(256 << 10) + kMargin];
  static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&one_at_a_time);
  gridDim.x = blocks, blockDim.x = threads, kernel = body, arguments = launch_arguments;
  shared_begin = shared, shared_end = shared + shared_bytes;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(shared, 0xff, shared_bytes + kMargin);
    RunBlock(threads);
    if (*shared_end != '\xff' || memcmp(shared_end, shared_end + 1, kMargin - 1))
      abort();
  }
  pthread_mutex_unlock(&one_at_a_time);
}

}  // namespace

// A kernel of four buffers and one more argument.
#define LAUNCH(name, Last)                                                        \
  extern "C" void launch_##name(uint32_t blocks, uint32_t threads,                \
                                uint32_t shared_bytes, void** launch_arguments) { \
    auto body = [] {                                                              \
      name(Argument<char*>(0), Argument<char*>(1), Argument<char*>(2),            \
           Argument<char*>(3), Argument<Last>(4));                                \
    };                                                                            \
    RunGrid(body, blocks, threads, shared_bytes, launch_arguments);               \
  }

#if IS_OPERAND
LAUNCH(clear, Operands)
LAUNCH(check, Operands)
#endif

#ifdef ROUTINE
LAUNCH(solve, Geometry)
#elif defined(COLUMNS_AT_ONCE)
LAUNCH(clear, Operands)
LAUNCH(begin, Operands)
LAUNCH(rotate, Operands)
LAUNCH(finish, Operands)
#else
extern "C" void launch_contract(uint32_t blocks, uint32_t threads,
                                uint32_t shared_bytes, void** launch_arguments) {
  auto body = [] {
    contract(Argument<char*>(0), Argument<char*>(1), Argument<char*>(2),
             Argument<char*>(3), Argument<Geometry>(4) AND_ITS_ADDITION);
  };
  RunGrid(body, blocks, threads, shared_bytes, launch_arguments);
}
#endif

#if IS_SPLIT
extern "C" void launch_add_partials(uint32_t blocks, uint32_t threads,
                                    uint32_t shared_bytes, void** launch_arguments) {
  auto body = [] {
    add_partials(Argument<char*>(0), Argument<char*>(1), Argument<Out*>(2),
                 Argument<Sum*>(3), Argument<Geometry>(4) AND_ITS_ADDITION);
  };
  RunGrid(body, blocks, threads, shared_bytes, launch_arguments);
}
#endif

}  // namespace emulation
