// Stands in for libcuda and libcudart, as far as TVM's runtime uses them, and refuses what they would refuse.
//
// EMULATOR_ARCH is the GPU, such as 90. EMULATOR_EXTENTS may name a file with a line for each kernel that will run:
// how many bytes before and after each pointer belong to its tensor. AddressSanitizer then guards all other memory.
// EMULATOR_LOG may name a file, which gets a line for each kernel and each graph that is launched.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>
#include <sstream>
#include <vector>

#include "emulator.h"

extern "C" [[gnu::weak]] void __asan_poison_memory_region(const volatile void*, size_t);
extern "C" [[gnu::weak]] void __asan_unpoison_memory_region(const volatile void*, size_t);

namespace {

enum Status { kOk = 0, kInvalidValue = 1, kOutOfMemory = 2, kInvalidImage = 200, kNotFound = 500, kWhileCapturing = 900 };

struct Function {
  BoundKernel* (*bind)(void** arguments);
  unsigned max_shared_bytes = 48 << 10;
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
};

struct Launch {
  std::shared_ptr<BoundKernel> kernel;
  LaunchConfig config;
};

using Graph = std::vector<Launch>;

auto& allocations = *new std::map<char*, size_t>;  // TVM frees memory after static objects are gone
Graph* captured;
void* capturing_stream;

const char* setting(const char* name) { return getenv(name) ? getenv(name) : ""; }

int arch() { return atoi(setting("EMULATOR_ARCH")); }

unsigned shared_limit() {
  static const std::map<int, unsigned> kibibytes = {{75, 64}, {80, 163}, {86, 99}, {87, 163}, {89, 99}, {90, 227}};
  return (kibibytes.count(arch()) ? kibibytes.at(arch()) : 48) << 10;
}

void log(const char* event) { std::ofstream(setting("EMULATOR_LOG"), std::ios::app) << event << '\n'; }

bool is_on_device(char* pointer) {
  auto next = allocations.upper_bound(pointer);
  return next != allocations.begin() && pointer < std::prev(next)->first + std::prev(next)->second;
}

void run(const Launch& launch, bool backwards) {
  static std::ifstream extents(setting("EMULATOR_EXTENTS"));
  std::string line;
  bool is_guarded = __asan_poison_memory_region && std::getline(extents, line);
  if (is_guarded)
    for (auto [start, size] : allocations) __asan_poison_memory_region(start, size);
  std::istringstream numbers(line);
  for (size_t number = 0, before, after; char* pointer = launch.kernel->pointer(number); ++number) {
    if (!is_on_device(pointer)) emulator_fail("an argument that is not in the GPU's memory");
    if (is_guarded && numbers >> before >> after) __asan_unpoison_memory_region(pointer - before, before + after);
  }
  emulator_run(*launch.kernel, launch.config.grid[0], launch.config.block[0], launch.config.shared_bytes, backwards);
  if (is_guarded)
    for (auto [start, size] : allocations) __asan_unpoison_memory_region(start, size);
}

}  // namespace

extern "C" {

int cudaMalloc(char** pointer, size_t size) {
  if (captured) return kWhileCapturing;
  if (posix_memalign(reinterpret_cast<void**>(pointer), 256, size)) return kOutOfMemory;
  allocations[static_cast<char*>(memset(*pointer, 0xff, size))] = size;
  return kOk;
}

int cudaFree(char* pointer) {
  if (captured) return kWhileCapturing;
  if (pointer && !allocations.erase(pointer)) return kInvalidValue;
  return free(pointer), kOk;
}

int cudaMemcpyAsync(char* to, char* from, size_t size, int kind, void*) {
  if (captured) return kWhileCapturing;
  if (size && kind != (is_on_device(to) ? 1 : 0) + (is_on_device(from) ? 2 : 0)) return kInvalidValue;
  return memcpy(to, from, size), kOk;
}

// The image is what the emulator's nvcc wrote: a word, and the path of a library.
int cuModuleLoadData(void** module, const char* image) {
  if (captured) return kWhileCapturing;
  *module = strncmp(image, "emulated ", 9) ? nullptr : dlopen(image + 9, RTLD_NOW);
  return *module ? kOk : kInvalidImage;
}

int cuModuleGetFunction(Function** function, void* module, const char* name) {
  void* bind = dlsym(module, ("bind_" + std::string(name)).c_str());
  return bind ? *function = new Function{reinterpret_cast<decltype(Function::bind)>(bind)}, kOk : kNotFound;
}

int cuFuncSetAttribute(Function* function, int attribute, unsigned value) {
  constexpr int kMaxDynamicShared = 8;
  if (attribute != kMaxDynamicShared || value > shared_limit()) return kInvalidValue;
  return function->max_shared_bytes = value, kOk;
}

int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** arguments, void**) {
  Launch launch = {std::shared_ptr<BoundKernel>(function->bind(arguments)), *config};
  bool is_flat = config->grid[1] * config->grid[2] * config->block[1] * config->block[2] == 1;
  bool fits = config->grid[0] < 1u << 31 && config->block[0] <= std::min(launch.kernel->max_threads, 1024u);
  if (!is_flat || !fits || config->shared_bytes > function->max_shared_bytes) return kInvalidValue;
  if (captured) return config->stream == capturing_stream ? captured->push_back(launch), kOk : kWhileCapturing;
  return log("kernel"), run(launch, false), kOk;
}

int cudaStreamBeginCapture(void* stream, int) {
  if (captured || !stream) return kWhileCapturing;
  return captured = new Graph, capturing_stream = stream, kOk;
}

int cudaStreamEndCapture(void*, Graph** graph) { return *graph = captured, captured = nullptr, kOk; }
int cudaGraphInstantiate(Graph** executable, Graph* graph, unsigned long long) { return *executable = new Graph(*graph), kOk; }
int cudaGraphDestroy(Graph* graph) { return delete graph, kOk; }
int cudaGraphExecDestroy(Graph* graph) { return delete graph, kOk; }

// Threads and blocks go the other way here, so that two calls of a module try both orders.
int cudaGraphLaunch(Graph* graph, void*) {
  log("graph");
  for (const Launch& launch : *graph) run(launch, true);
  return kOk;
}

int cudaDeviceGetAttribute(int* value, int attribute, int) {
  enum { kThreads = 1, kShared = 8, kWarpSize = 10, kMultiprocessors = 16, kMajor = 75, kMinor = 76 };
  const std::map<int, int> known = {{kThreads, 1024},       {kShared, 48 << 10},   {kWarpSize, 32},
                                    {kMultiprocessors, 16}, {kMajor, arch() / 10}, {kMinor, arch() % 10}};
  return known.count(attribute) ? *value = known.at(attribute), kOk : kInvalidValue;
}

int cudaGetDeviceCount(int* count) { return *count = 1, kOk; }
int cudaMemGetInfo(size_t* available, size_t* total) { return *available = *total = size_t(8) << 30, kOk; }
int cudaGetDevice(int* device) { return *device = 0, kOk; }
int cudaSetDevice(int device) { return device ? kInvalidValue : kOk; }
int cuDeviceGetName(char* name, int size, int) { return strncpy(name, "Emulator", size), kOk; }
int cudaStreamCreate(void** stream) { return *stream = new char, kOk; }
int cudaStreamCreateWithFlags(void** stream, unsigned) { return cudaStreamCreate(stream); }
int cudaStreamDestroy(char* stream) { return delete stream, kOk; }
int cudaStreamSynchronize(void*) { return captured ? kWhileCapturing : kOk; }
int cuModuleUnload(void*) { return kOk; }
int cudaGetLastError() { return kOk; }
int cudaPeekAtLastError() { return kOk; }

const char* cudaGetErrorName(int status) { return status == kWhileCapturing ? "not allowed while capturing" : "refused"; }
const char* cudaGetErrorString(int status) { return cudaGetErrorName(status); }
int cuGetErrorName(int status, const char** name) { return *name = cudaGetErrorName(status), kOk; }
int cuGetErrorString(int status, const char** name) { return cuGetErrorName(status, name); }

// TVM's library needs these to load.
#define UNUSED(name) \
  void name() { emulator_fail(#name " is not emulated"); }
UNUSED(cuTensorMapEncodeTiled)
UNUSED(cudaEventCreate)
UNUSED(cudaEventDestroy)
UNUSED(cudaEventElapsedTime)
UNUSED(cudaEventRecord)
UNUSED(cudaEventSynchronize)
UNUSED(cudaFreeHost)
UNUSED(cudaGetDeviceProperties)
UNUSED(cudaMallocHost)
UNUSED(cudaMemcpyPeerAsync)
UNUSED(cudaStreamWaitEvent)
}
