// Builds the real kernels of one SOURCE into a library that the stand-in can launch.

#include SOURCE

namespace {

template <typename Result, typename Workspace, typename Fifth>
void Launch(void (*kernel)(const char*, const char*, Result*, Workspace*, Fifth),
            uint32_t blocks, uint32_t threads, uint32_t shared_bytes,
            void** arguments) {
  auto buffer = [&](int index) { return *static_cast<char**>(arguments[index]); };
  Fifth fifth;
  memcpy(&fifth, arguments[4], sizeof(fifth));
  shared_memory = static_cast<char*>(calloc(shared_bytes, 1));
  gridDim = {blocks}, blockDim = {threads};
  for (blockIdx = {0}; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx = {0}; threadIdx.x < threads; ++threadIdx.x) {
      kernel(buffer(0), buffer(1), reinterpret_cast<Result*>(buffer(2)),
             reinterpret_cast<Workspace*>(buffer(3)), fifth);
    }
  }
  free(shared_memory);
}

}  // namespace

#define EXPORT(kernel)                                                              \
  extern "C" [[gnu::visibility("default")]] void launch_##kernel(                   \
      uint32_t blocks, uint32_t threads, uint32_t shared_bytes, void** arguments) { \
    Launch(kernel, blocks, threads, shared_bytes, arguments);                       \
  }

#ifdef COLUMNS_AT_ONCE
EXPORT(clear)
EXPORT(begin)
EXPORT(rotate)
EXPORT(finish)
#else
EXPORT(contract)
#endif

#if IS_OPERAND
EXPORT(clear)
EXPORT(check)
#endif

#if IS_SPLIT
EXPORT(add_partials)
#endif
