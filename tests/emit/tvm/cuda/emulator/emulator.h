// What the emulated driver, the emulated multiprocessor and the compiled kernels know of each other.
#pragma once
#include <cstddef>
#include <cstdint>

struct Index { unsigned x; };
enum Operands { kEightHalves, kHalves, kBfloat16, kTf32 };  // of an mma

// A wgmma. Its rows are either in shared memory, or in `registers`.
struct WarpgroupProduct {
  Operands operands;
  int columns;
  bool adds;
  float* sums;
  uint64_t weights, rows;
  const unsigned* registers;
};

// A kernel with its arguments, which are copied at the launch, as CUDA does.
struct BoundKernel {
  virtual ~BoundKernel() = default;
  virtual void run() const = 0;
  virtual char* pointer(size_t number) const = 0;  // null if that argument is none
  unsigned max_threads = 0;
};

extern "C" {
extern Index threadIdx, blockIdx;
extern unsigned char* emulator_shared;

[[noreturn]] void emulator_fail(const char* message);
void emulator_run(const BoundKernel& kernel, unsigned blocks, unsigned threads, size_t shared_bytes, bool backwards);

void emulator_barrier();
void emulator_note_access(const void* address, size_t size);
void emulator_start_copy(unsigned shared_address, const void* source, int size);
void emulator_close_batch();
void emulator_await_batches(size_t left);
void emulator_load_matrices(unsigned* four_words, unsigned shared_address);
void emulator_multiply(float* c, const unsigned* a, const unsigned* b, Operands operands);
void emulator_start_product(const WarpgroupProduct& product);
void emulator_close_products();
void emulator_await_products(size_t left);
}
