// The part of CUDA C++ that the kernels use. Functions that --use_fast_math would change are left out on purpose.
#pragma once
#include <time.h>

#include <utility>

#include "emulator.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define __syncthreads emulator_barrier
#define __builtin_assume(claim) ((claim) ? void() : emulator_fail("a false assumption"))
#define __isGlobal(address) true
#define __shfl_sync(lanes, value, source) (value)  // only of values that the lanes share
#define memcpy __builtin_memcpy
#define fabsf __builtin_fabsf
#define floorf __builtin_floorf
#define nearbyintf __builtin_nearbyintf
#define exp2f __builtin_exp2f
#define log2f __builtin_log2f
#define __expf __builtin_expf
#define __popc __builtin_popcount
#define __fsqrt_rn __builtin_sqrtf
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")

#ifdef __aarch64__
using half = __fp16;
#else
using half = _Float16;
#endif
#define __float2half_rn(value) half(value)

// Tells the emulator of each access, which it checks for alignment and bank conflicts.
template <int kWords>
struct alignas(4 * kWords) Vector {
  unsigned words[kWords];
  Vector() = default;
  Vector(const Vector& source) { emulator_note_access(&source, sizeof source), memcpy(words, source.words, sizeof words); }
  void operator=(const Vector& value) { emulator_note_access(this, sizeof value), memcpy(words, value.words, sizeof words); }
};
using uint2 = Vector<2>;
using uint4 = Vector<4>;

inline int max(int a, int b) { return a > b ? a : b; }
inline int min(int a, int b) { return a < b ? a : b; }
inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a * (fabsf(b) > 0x1p126f ? 0.0f : 1.0f / b); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int value) { return __builtin_bit_cast(float, value); }
inline int atomicAdd(int* place, int value) { return std::exchange(*place, *place + value); }
inline int atomicMax(int* place, int value) { return std::exchange(*place, max(*place, value)); }
inline int atomicOr(int* place, int value) { return std::exchange(*place, *place | value); }
inline size_t __cvta_generic_to_shared(const void* place) { return (const unsigned char*)place - emulator_shared; }

// Each PTX instruction, with its operands in the order of its text.
namespace ptx {

inline void cp_async_cg_shared_global(unsigned target, const void* source, int size, int real_size) {
  if (__CUDA_ARCH__ < 800 || size != 16) emulator_fail("this cp.async does not exist");
  emulator_start_copy(target, source, real_size);
}

inline void griddepcontrol_wait() {}
inline void griddepcontrol_launch_dependents() {}

inline void cp_async_commit_group() { emulator_close_batch(); }
inline void cp_async_wait_group(int left) { emulator_await_batches(left); }

inline void ldmatrix_sync_aligned_m8n8_x4_shared_b16(unsigned& r0, unsigned& r1, unsigned& r2, unsigned& r3, unsigned row) {
  unsigned words[4];
  emulator_load_matrices(words, row);
  r0 = words[0], r1 = words[1], r2 = words[2], r3 = words[3];
}

inline void multiply(Operands operands, float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned a2,
                     unsigned a3, unsigned b0, unsigned b1, float c0, float c1, float c2, float c3) {
  if (__CUDA_ARCH__ < 800 && operands != kEightHalves) emulator_fail("this mma does not exist");
  float c[] = {c0, c1, c2, c3};
  unsigned a[] = {a0, a1, a2, a3}, b[] = {b0, b1};
  emulator_multiply(c, a, b, operands);
  d0 = c[0], d1 = c[1], d2 = c[2], d3 = c[3];
}

inline void mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32(auto&&... operands) { multiply(kHalves, operands...); }
inline void mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32(auto&&... operands) { multiply(kBfloat16, operands...); }
inline void mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32(auto&&... operands) { multiply(kTf32, operands...); }

inline void mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32(float& d0, float& d1, float& d2, float& d3, unsigned a0,
                                                             unsigned a1, unsigned b0, auto... c) {
  multiply(kEightHalves, d0, d1, d2, d3, a0, a1, 0, 0, b0, 0, c...);
}

inline void cvt_rn_bf16x2_f32(unsigned& pair, float upper, float lower) {
  auto rounded = [](unsigned bits) {
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  pair = rounded(__float_as_int(upper)) << 16 | rounded(__float_as_int(lower));
}

// A wgmma is given the first register of each list, since the others follow it.
inline void wgmma(Operands operands, int columns, float& sums, unsigned long long rows, uint64_t weights, bool adds) {
  emulator_start_product({operands, columns, adds, &sums, weights, rows, nullptr});
}

inline void wgmma(Operands operands, int columns, float& sums, const unsigned& rows, uint64_t weights, bool adds) {
  emulator_start_product({operands, columns, adds, &sums, weights, 0, &rows});
}

inline void wgmma_fence_sync_aligned() {}
inline void wgmma_commit_group_sync_aligned() { emulator_close_products(); }
inline void wgmma_wait_group_sync_aligned(int left) { emulator_await_products(left); }
inline void fence_proxy_async_shared_cta() {}

inline void cp_async_bulk_prefetch_L2_global(const void* source, int size) {
  if (__CUDA_ARCH__ < 900 || size <= 0 || size % 16) emulator_fail("this prefetch does not exist");
  uint4 first = *(const uint4*)source, last = ((const uint4*)source)[size / 16 - 1];
}

inline void mov_b32(int& target, int source) { target = source; }
inline void mov_b64(void*& target, void* source) { target = source; }
inline void max_NaN_f32(float& result, float a, float b) { result = a > b || a != a ? a : b; }
inline void min_NaN_f32(float& result, float a, float b) { result = a < b || a != a ? a : b; }

inline long long globaltimer() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

inline void mov_u64(long long& target, long long (*source)()) { target = source(); }

}  // namespace ptx

// Every parameter is a pointer or an int, and the pointers come first.
template <class... Parameters>
struct Bound : BoundKernel {
  void (*kernel)(Parameters...);
  alignas(8) char values[sizeof...(Parameters)][8];

  Bound(void (*function)(Parameters...), unsigned threads, void** arguments) : kernel(function) {
    max_threads = threads;
    size_t number = 0;
    ((memcpy(values[number], arguments[number], sizeof(Parameters)), ++number), ...);
  }

  template <size_t... kNumbers>
  void call(std::index_sequence<kNumbers...>) const { kernel(*(Parameters const*)values[kNumbers]...); }

  void run() const override { call(std::index_sequence_for<Parameters...>()); }

  char* pointer(size_t number) const override {
    return number < (std::is_pointer_v<Parameters> + ...) ? *(char* const*)values[number] : nullptr;
  }
};
