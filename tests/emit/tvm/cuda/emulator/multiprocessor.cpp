// Runs blocks one after another, with each thread as a fibre.
//
// A warp runs as far ahead of the others as barriers allow, and threads take turns either forwards or backwards. So a
// missing barrier gives a wrong result every time, and not by chance.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <set>
#include <vector>

#include "emulator.h"

Index threadIdx, blockIdx;
unsigned char* emulator_shared;

namespace {

constexpr unsigned kWarp = 32, kBanks = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;
constexpr int kPoison = 0xff;  // NaN as a float and as a half

struct Copy { unsigned address; unsigned char bytes[16]; };
using Line = std::array<unsigned, 8>;  // 32 bytes of depth
struct Product : WarpgroupProduct { Line own_rows[2]; };
struct Access { size_t address, size; };

struct Thread {
  enum { kReady, kAtBarrier, kWithWarp, kDone } state;
  void* resume_at[5];
  bool has_stack = false;
  std::deque<std::vector<Copy>> batches;  // the last is still open
  std::deque<std::vector<Product>> products;  // likewise
  std::vector<Access> accesses;  // of shared memory, since the last barrier
  // The operands of an instruction that the whole warp executes.
  void (*instruction)(Thread* lanes);
  void* result;
  const unsigned *a, *b;
  unsigned number;
};

Thread threads[kMaxThreads];
Thread* current;
void* scheduler[5];
const BoundKernel* running;
size_t shared_size;

// Unlike swapcontext, these make no system call.
[[gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void pause(decltype(Thread::state) state) {
  current->state = state;
  if (!__builtin_setjmp(current->resume_at)) jump(scheduler);
}

void fibre() {
  for (;;) {
    running->run();
    pause(Thread::kDone);
  }
}

[[gnu::noinline]] void start_fibre() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fibre, 0);
  current->has_stack = true;
  setcontext(&context);
}

[[gnu::noinline]] void resume(unsigned number) {
  current = &threads[number];
  threadIdx.x = number;
  if (!__builtin_setjmp(scheduler)) current->has_stack ? jump(current->resume_at) : start_fibre();
}

// Shared memory serves 128 bytes at a time, from neighbouring lanes, unless they want different words of one bank.
void check_banks(Thread* lanes) {
  size_t count = lanes[0].accesses.size();
  bool in_step = std::all_of(lanes, lanes + kWarp, [&](auto& lane) { return lane.accesses.size() == count; });
  for (size_t turn = 0; in_step && turn < count; ++turn) {
    size_t size = lanes[0].accesses[turn].size, together = 4 * kBanks / size;
    for (size_t first = 0; first < kWarp; first += together) {
      std::set<size_t> places, banks;
      for (size_t lane = first; lane < first + together; ++lane) {
        places.insert(lanes[lane].accesses[turn].address);
        banks.insert(lanes[lane].accesses[turn].address / 4 % kBanks);
      }
      if (banks.size() < places.size()) emulator_fail("a bank conflict in shared memory");
    }
  }
}

void run_warp(unsigned first, unsigned count, bool backwards) {
  Thread* lanes = threads + first;
  for (;;) {
    for (unsigned turn = 0; turn < count; ++turn) resume(first + (backwards ? count - 1 - turn : turn));
    auto waits = [](const Thread& lane) { return lane.state == Thread::kWithWarp; };
    if (std::none_of(lanes, lanes + count, waits)) break;
    auto agrees = [&](const Thread& lane) { return waits(lane) && lane.instruction == lanes[0].instruction; };
    if (std::count_if(lanes, lanes + count, agrees) != kWarp) emulator_fail("a warp instruction without the whole warp");
    lanes[0].instruction(lanes);
  }
  if (count == kWarp) check_banks(lanes);
  for (unsigned lane = 0; lane < count; ++lane) lanes[lane].accesses.clear();
}

void run_block(unsigned count, bool backwards) {
  if (shared_size) memset(emulator_shared, kPoison, shared_size);
  unsigned warps = (count + kWarp - 1) / kWarp;
  for (;;) {
    for (unsigned turn = 0; turn < warps; ++turn) {
      unsigned first = kWarp * (backwards ? warps - 1 - turn : turn);
      run_warp(first, std::min(kWarp, count - first), backwards);
    }
    unsigned done = std::count_if(threads, threads + count, [](auto& thread) { return thread.state == Thread::kDone; });
    if (done == count) break;
    if (done) emulator_fail("a barrier that some threads never reach");
  }
  for (unsigned number = 0; number < count; ++number) {
    for (auto& batch : threads[number].batches)
      if (!batch.empty()) emulator_fail("a thread ended with copies under way");
    for (auto& batch : threads[number].products)
      if (!batch.empty()) emulator_fail("a thread ended with products under way");
    threads[number].batches.clear(), threads[number].products.clear();
  }
}

unsigned char* shared_vector(unsigned address) {
  if (address > shared_size || shared_size - address < 16) emulator_fail("an address outside shared memory");
  emulator_note_access(emulator_shared + address, 16);
  return emulator_shared + address;
}

// Of the two halves in each word.
float half_of(const unsigned* words, int number) {
  static const auto values = [] {
    std::vector<float> all(1 << 16);
    for (int bits = 0; bits < 1 << 16; ++bits) {
      int exponent = bits >> 10 & 31, fraction = bits & 1023;
      float magnitude = exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
      all[bits] = (exponent < 31 ? magnitude : fraction ? NAN : INFINITY) * (bits >> 15 ? -1 : 1);
    }
    return all;
  }();
  return values[words[number / 2] >> (number % 2 * 16) & 0xffff];
}

// The layouts below are those of ldmatrix and mma in the PTX manual, as CUTLASS's traits also state them.
void load_matrices(Thread* lanes) {
  for (unsigned lane = 0; lane < kWarp; ++lane)
    for (unsigned matrix = 0; matrix < 4; ++matrix) {
      const unsigned char* row = emulator_shared + lanes[8 * matrix + lane / 4].number;
      memcpy(static_cast<unsigned*>(lanes[lane].result) + matrix, row + lane % 4 * 4, 4);
    }
}

// The element of this number in some registers.
float element(const unsigned* words, int number, Operands operands) {
  if (operands == kTf32) return __builtin_bit_cast(float, words[number] & 0xffffe000);
  if (operands == kBfloat16) return __builtin_bit_cast(float, words[number / 2] >> (number % 2 * 16) << 16);
  return half_of(words, number);
}

// Tensor cores round their sums toward zero.
float truncated(double sum) {
  float nearest = sum;
  return std::abs(nearest) > std::abs(sum) && std::isfinite(nearest) ? std::nextafter(nearest, 0.0f) : nearest;
}

void multiply(Thread* lanes) {
  auto operands = Operands(lanes[0].number);
  int in_word = operands == kTf32 ? 1 : 2, words = operands == kEightHalves ? 1 : 2, depth = 4 * in_word * words;
  float a[16][16], b[16][8];
  double product[16][8] = {};
  for (unsigned lane = 0; lane < kWarp; ++lane)
    for (int word = 0; word < words; ++word)
      for (int i = 0; i < in_word; ++i) {
        int g = lane / 4, k = (4 * word + lane % 4) * in_word + i;
        for (int lower : {0, 1}) a[g + 8 * lower][k] = element(lanes[lane].a + 2 * word + lower, i, operands);
        b[k][g] = element(lanes[lane].b + word, i, operands);
      }
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < depth; ++k)
      for (int column = 0; column < 8; ++column) product[row][column] += double(a[row][k]) * b[k][column];
  for (unsigned lane = 0; lane < kWarp; ++lane)
    for (int i = 0; i < 4; ++i) {
      float& sum = static_cast<float*>(lanes[lane].result)[i];
      sum = truncated(sum + product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
    }
}

// Of the swizzled matrix that a descriptor names.
Line line_of(uint64_t descriptor, unsigned line) {
  unsigned start = (descriptor & 0x3fff) << 4, eight_lines = (descriptor >> 32 & 0x3fff) << 4, mode = descriptor >> 62;
  if (mode != 1 && mode != 2) emulator_fail("this layout of a matrix is not emulated");
  unsigned pitch = 256 >> mode;
  Line words;
  for (unsigned chunk = 0; chunk < 2; ++chunk) {
    unsigned address = start + line / 8 * eight_lines + line % 8 * pitch + 16 * chunk;
    address ^= address >> 3 & (pitch - 16);
    if (address + 16 > shared_size) emulator_fail("an address outside shared memory");
    memcpy(&words[4 * chunk], emulator_shared + address, 16);
  }
  return words;
}

void gather_rows(Thread* lanes) {
  for (unsigned lane = 0; lane < kWarp; ++lane)
    for (int lower : {0, 1})
      for (int word = 0; word < 8; ++word)
        static_cast<Line*>(lanes[lane].result)[lower][word] = lanes[lane / 4 * 4 + word % 4].a[word / 4 * 2 + lower];
}

// The current thread's part: each of the four warps has 16 rows, laid out as for mma.
void multiply(Product& product) {
  unsigned warp = threadIdx.x / kWarp % 4, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  for (int lower : {0, 1}) {
    Line row = product.registers ? product.own_rows[lower] : line_of(product.rows, 16 * warp + g + 8 * lower);
    for (int column = 0; column < product.columns / 4; ++column) {
      Line weights = line_of(product.weights, column / 2 * 8 + 2 * t + column % 2);
      float& result = product.sums[column / 2 * 4 + 2 * lower + column % 2];
      double sum = product.adds ? result : 0;
      for (int k = 0; k < (product.operands == kTf32 ? 8 : 16); ++k)
        sum += double(element(row.data(), k, product.operands)) * element(weights.data(), k, product.operands);
      result = truncated(sum);
    }
  }
}

}  // namespace

void emulator_fail(const char* message) {
  fprintf(stderr, "Emulator: %s, in block %u, thread %u\n", message, blockIdx.x, threadIdx.x);
  _Exit(1);
}

void emulator_run(const BoundKernel& kernel, unsigned blocks, unsigned count, size_t shared_bytes, bool backwards) {
  running = &kernel;
  shared_size = shared_bytes;
  if (posix_memalign(reinterpret_cast<void**>(&emulator_shared), 128, shared_bytes)) emulator_fail("out of memory");
  for (unsigned turn = 0; turn < blocks; ++turn) {
    blockIdx.x = backwards ? blocks - 1 - turn : turn;
    run_block(count, backwards);
  }
  free(emulator_shared);
}

void emulator_barrier() { pause(Thread::kAtBarrier); }

void emulator_note_access(const void* address, size_t size) {
  if (reinterpret_cast<uintptr_t>(address) % size) emulator_fail("a misaligned vector");
  size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(emulator_shared);
  if (offset < shared_size && blockIdx.x == 0) current->accesses.push_back({offset, size});
}

// The copy may land at any time until it is awaited. So its target is spoilt at once, and filled at the last moment.
void emulator_start_copy(unsigned address, const void* source, int size) {
  Copy copy = {address, {}};
  emulator_note_access(source, 16);
  memcpy(copy.bytes, source, size);
  memset(shared_vector(address), kPoison, 16);
  if (current->batches.empty()) current->batches.emplace_back();
  current->batches.back().push_back(copy);
}

void emulator_close_batch() { current->batches.resize(std::max<size_t>(current->batches.size(), 1) + 1); }

void emulator_await_batches(size_t left) {
  for (auto& batches = current->batches; batches.size() > left + 1; batches.pop_front())
    for (const Copy& copy : batches.front()) memcpy(emulator_shared + copy.address, copy.bytes, 16);
}

void emulator_load_matrices(unsigned* four_words, unsigned address) {
  shared_vector(address);
  current->instruction = load_matrices, current->result = four_words, current->number = address;
  pause(Thread::kWithWarp);
}

void emulator_multiply(float* c, const unsigned* a, const unsigned* b, Operands operands) {
  current->instruction = multiply, current->result = c, current->a = a, current->b = b, current->number = operands;
  pause(Thread::kWithWarp);
}

// A product may read shared memory at any time until it is awaited, so it does so at the last moment.
void emulator_start_product(const WarpgroupProduct& started) {
  Product product = {started, {}};
  if (product.registers) {
    current->instruction = gather_rows, current->result = product.own_rows, current->a = product.registers;
    pause(Thread::kWithWarp);
  }
  if (current->products.empty()) current->products.emplace_back();
  current->products.back().push_back(product);
}

void emulator_close_products() { current->products.resize(std::max<size_t>(current->products.size(), 1) + 1); }

void emulator_await_products(size_t left) {
  for (auto& batches = current->products; batches.size() > left + 1; batches.pop_front())
    for (Product& product : batches.front()) multiply(product);
}
