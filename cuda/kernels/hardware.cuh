// Everything that the kernels need from the GPU beyond plain C++. NVRTC has no standard
// library, and the CUDA toolkit's headers may not be installed.

#pragma once

using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;

struct Half {
  unsigned short bits;
};

struct Bfloat {
  unsigned short bits;
};

inline float Widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

inline float Widen(Bfloat x) { return __uint_as_float(uint32_t{x.bits} << 16); }

inline void Narrow(float x, Half& narrow) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
}

inline void Narrow(float x, Bfloat& narrow) {
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
}

inline char* DynamicSharedMemory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// Swaps words with the lane whose number differs in the bits `distance`. The whole warp
// must take part.
template <int kWords>
inline void ExchangeWithLane(uint32_t (&words)[kWords], int distance) {
#pragma unroll
  for (uint32_t& word : words) word = __shfl_xor_sync(~0u, word, distance);
}

// Waits until other thread blocks have raised a counter this far. Once the block has
// passed a barrier, it sees whatever they wrote before they raised it.
inline void AwaitCount(const uint32_t& counter, uint32_t least) {
  while (static_cast<const volatile uint32_t&>(counter) < least) __nanosleep(100);
  __threadfence();
}

// Starts a copy from global to shared memory, of 4, 8 or 16 aligned bytes.
template <int kBytes>
inline void StartCopy(char* to, const char* from) {
  auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from),
                 "n"(kBytes));
  }
}

// Closes the group of copies that this thread has started since the last one.
inline void CloseCopyGroup() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
inline void AwaitCopyGroups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Starts to bring an address into the L2 cache, which takes no register.
inline void Prefetch(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// A tensor core would truncate, which biases a sum.
inline float RoundToTf32(float x) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return __uint_as_float(bits);
}

// A warp adds the product of 16 rows and 8 columns, over 8 terms in TF32 or 4 in 64
// bits. With g = lane / 4 and t = lane % 4, a lane holds:
//   top[i], bottom[i]: term t + 4 i of rows g and g + 8
//   column[i]:         term t + 4 i of column g
//   the sums:          rows g and g + 8, at columns 2 t and 2 t + 1
inline void MultiplyOnTensorCore(const float (&top)[2], const float (&bottom)[2],
                                 const float (&column)[2], float& top_left,
                                 float& top_right, float& bottom_left,
                                 float& bottom_right) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(top_left), "+f"(top_right), "+f"(bottom_left), "+f"(bottom_right)
      : "r"(__float_as_uint(top[0])), "r"(__float_as_uint(bottom[0])),
        "r"(__float_as_uint(top[1])), "r"(__float_as_uint(bottom[1])),
        "r"(__float_as_uint(column[0])), "r"(__float_as_uint(column[1])));
}

inline void MultiplyOnTensorCore(const double (&top)[1], const double (&bottom)[1],
                                 const double (&column)[1], double& top_left,
                                 double& top_right, double& bottom_left,
                                 double& bottom_right) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(top_left), "+d"(top_right), "+d"(bottom_left), "+d"(bottom_right)
      : "d"(top[0]), "d"(bottom[0]), "d"(column[0]));
#else  // An A100 takes eight rows at a time.
  auto multiply = [&](double row, double& left, double& right) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, "
        "%1};"
        : "+d"(left), "+d"(right)
        : "d"(row), "d"(column[0]));
  };
  multiply(top[0], top_left, top_right);
  multiply(bottom[0], bottom_left, bottom_right);
#endif
}
