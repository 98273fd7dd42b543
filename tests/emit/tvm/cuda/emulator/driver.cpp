// Stands in for libcuda and libcudart, as far as TVM and Runner use them, and refuses what they would refuse.
// A stream's work is done as late as CUDA allows, so that a missing synchronisation gives wrong values.
//
// EMULATOR_ARCH lists the GPUs, such as 90 or 86,90. EMULATOR_EXTENTS may name a file with a line for each kernel that
// will run: how many bytes before and after each pointer belong to its tensor. AddressSanitizer then guards all other
// memory. EMULATOR_LOG may name a file, which gets a line for each launch, copy, allocation and synchronisation.
// EMULATOR_RECORDING_MS makes each recording of a graph last so long, to let other threads run into it.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>
#include <thread>
#include <utility>
#include <vector>

#include "emulator.h"

extern "C" [[gnu::weak]] void __asan_poison_memory_region(const volatile void*, size_t);
extern "C" [[gnu::weak]] void __asan_unpoison_memory_region(const volatile void*, size_t);

namespace {

enum Status {
  kOk = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNoDevice = 100,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kNotFound = 500,
  kWhileCapturing = 900,
  kCaptureInvalidated = 901,
};
enum CaptureMode { kGlobal, kThreadLocal, kRelaxed };
enum CopyKind { kToDevice = 1, kToHost = 2 };
constexpr int kHost = -1, kPageable = -2;  // in place of a device's number

struct Function {
  BoundKernel* (*bind)(void** arguments);
  unsigned max_shared_bytes = 48 << 10;
};

struct Stream;

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Stream* stream;
  void* attributes;
  unsigned attribute_count;
};

struct Launch {
  std::shared_ptr<BoundKernel> kernel;
  LaunchConfig config;
  int device;
};

using Graph = std::vector<Launch>;

struct Capture {
  CaptureMode mode;
  std::thread::id thread;
  Graph graph = {};
  bool is_invalid = false;
};

struct Stream {
  int device;
  bool is_blocking;  // it takes turns with the default stream
  std::unique_ptr<Capture> capture = nullptr;
};

struct Allocation {
  size_t size;
  int device;
};

// These are never destroyed, since TVM frees memory after static objects are gone.
auto& mutex = *new std::recursive_mutex;
auto& allocations = *new std::map<char*, Allocation>;
auto& streams = *new std::set<Stream*>;
auto& queues = *new std::map<Stream*, std::vector<std::function<void()>>>;
#define LOCKED std::lock_guard lock(mutex)

thread_local CaptureMode thread_mode = kGlobal;
thread_local int contexts[16], depth;  // a stack of devices

int current() { return depth ? contexts[depth - 1] : 0; }

const char* setting(const char* name) { return getenv(name) ? getenv(name) : ""; }

std::vector<int> numbers_in(const char* name) {
  std::vector<int> numbers;
  std::istringstream list(setting(name));
  for (std::string item; std::getline(list, item, ',');) numbers.push_back(atoi(item.c_str()));
  return numbers;
}

// CUDA reads CUDA_VISIBLE_DEVICES once, and stops at the first number that is no GPU's.
// A process that is forked after that can use none.
const std::vector<int>& archs() {
  static const pid_t starter = getpid();
  static auto& visible = *[] {
    std::vector<int> all = numbers_in("EMULATOR_ARCH"), *visible = new std::vector<int>;
    if (!getenv("CUDA_VISIBLE_DEVICES")) *visible = all;
    for (size_t device : numbers_in("CUDA_VISIBLE_DEVICES")) {
      if (device >= all.size()) break;
      visible->push_back(all[device]);
    }
    return visible;
  }();
  if (getpid() != starter) visible.clear();
  return visible;
}

int arch() { return archs().at(current()); }

unsigned shared_limit() {
  static const std::map<int, unsigned> kibibytes = {{75, 64},  {80, 163}, {86, 99},   {87, 163},
                                                    {89, 99},  {90, 227}, {100, 227}, {120, 99}};
  return (kibibytes.count(arch()) ? kibibytes.at(arch()) : 48) << 10;
}

// Whether the GPU can run any of a list such as "code=sm_90a code=compute_90".
bool can_run(const char* codes) {
  for (const char* code = codes; (code = strstr(code, "code=")); ++code) {
    char* suffix;
    int built = strtol(strchr(code, '_') + 1, &suffix, 10);
    bool is_ptx = !strncmp(code, "code=compute", 12);
    if (*suffix == 'a' ? built == arch() : built <= arch() && (is_ptx || built / 10 == arch() / 10)) return true;
  }
  return !*codes;
}

void log(const std::string& event) { std::ofstream(setting("EMULATOR_LOG"), std::ios::app) << event << '\n'; }

int device_of(char* pointer, size_t size = 1) {
  auto next = allocations.upper_bound(pointer);
  if (next == allocations.begin()) return kPageable;
  auto [start, allocation] = *std::prev(next);
  return pointer + size <= start + allocation.size ? allocation.device : kPageable;
}

// Spoils each recording that the present call conflicts with, and says whether there is one.
bool conflicts(const std::function<bool(Stream&, Capture&)>& with) {
  bool found = false;
  for (Stream* stream : streams)
    if (stream->capture && with(*stream, *stream->capture)) found = stream->capture->is_invalid = true;
  return found;
}

// For calls that allocate, free or wait. The rule is in the manual of cuThreadExchangeStreamCaptureMode.
bool is_forbidden() {
  return thread_mode != kRelaxed && conflicts([](Stream&, Capture& capture) {
           bool is_own = capture.thread == std::this_thread::get_id();
           return is_own ? capture.mode != kRelaxed : capture.mode == kGlobal && thread_mode == kGlobal;
         });
}

// For work other than kernels. In any mode, the default stream must not wait for one that is being recorded.
bool is_unusable(Stream* used) {
  return conflicts([=](Stream& stream, Capture&) { return used ? &stream == used : stream.is_blocking; });
}

auto& queue_of(Stream* stream) { return queues[stream && !stream->is_blocking ? stream : nullptr]; }

void finish(std::vector<std::function<void()>>& queue) {
  for (auto& work : std::exchange(queue, {})) work();
}

int allocate(char** pointer, size_t size, int device) {
  LOCKED;
  if (is_forbidden()) return kWhileCapturing;
  if (posix_memalign(reinterpret_cast<void**>(pointer), 256, size)) return kOutOfMemory;
  allocations[static_cast<char*>(memset(*pointer, 0xff, size))] = {size, device};
  return log("allocate"), kOk;
}

int release(char* pointer) {
  LOCKED;
  if (is_forbidden()) return kWhileCapturing;
  for (auto& [stream, queue] : queues) finish(queue);
  if (pointer && !allocations.erase(pointer)) return kInvalidValue;
  return log("free"), free(pointer), kOk;
}

void run(const Launch& launch, bool backwards) {
  static std::ifstream extents(setting("EMULATOR_EXTENTS"));
  std::string line;
  bool is_guarded = __asan_poison_memory_region && std::getline(extents, line);
  if (is_guarded)
    for (auto [start, allocation] : allocations) __asan_poison_memory_region(start, allocation.size);
  std::istringstream numbers(line);
  for (size_t number = 0, before, after; char* pointer = launch.kernel->pointer(number); ++number) {
    if (device_of(pointer) != launch.device) emulator_fail("an argument that is not in the GPU's memory");
    if (is_guarded && numbers >> before >> after) __asan_unpoison_memory_region(pointer - before, before + after);
  }
  emulator_run(*launch.kernel, launch.config.grid[0], launch.config.block[0], launch.config.shared_bytes, backwards);
  if (is_guarded)
    for (auto [start, allocation] : allocations) __asan_unpoison_memory_region(start, allocation.size);
}

}  // namespace

extern "C" {

int cudaMalloc(char** pointer, size_t size) { return allocate(pointer, size, current()); }
int cudaFree(char* pointer) { return release(pointer); }

// Pageable memory is read at once, though the bytes arrive later. A copy to it waits for the stream.
int cudaMemcpyAsync(char* to, char* from, size_t size, int kind, Stream* stream) {
  LOCKED;
  if (is_unusable(stream)) return kWhileCapturing;
  if (!size) return kOk;
  int target = device_of(to, size), source = device_of(from, size);
  if (kind != (target >= 0 ? kToDevice : 0) + (source >= 0 ? kToHost : 0)) return kInvalidValue;
  bool is_pageable = source == kPageable || target == kPageable;
  log((is_pageable ? "pageable " : "") + std::string(kind == kToHost ? "download " : "upload ") + std::to_string(size));
  auto staged = std::make_shared<std::string>(from, source == kPageable ? size : 0);
  queue_of(stream).push_back([=] { memcpy(to, source == kPageable ? staged->data() : from, size); });
  if (target == kPageable) finish(queue_of(stream));
  return kOk;
}

// The image is what the emulator's nvcc wrote: a word, the path of a library, a zero, and what it was compiled for.
int cuModuleLoadData(void** module, const char* image) {
  LOCKED;
  if (is_forbidden()) return kWhileCapturing;
  if (strncmp(image, "emulated ", 9)) return kInvalidImage;
  if (!can_run(image + strlen(image) + 1)) return kNoBinaryForGpu;
  return (*module = dlopen(image + 9, RTLD_NOW)) ? kOk : kInvalidImage;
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
  LOCKED;
  Launch launch = {std::shared_ptr<BoundKernel>(function->bind(arguments)), *config, current()};
  bool is_flat = config->grid[1] * config->grid[2] * config->block[1] * config->block[2] == 1;
  bool fits = config->grid[0] > 0 && config->grid[0] < 1u << 31 &&
              config->block[0] <= std::min(launch.kernel->max_threads, 1024u);
  if (!is_flat || !fits || config->shared_bytes > function->max_shared_bytes) return kInvalidValue;
  Stream* stream = config->stream;
  if (stream && stream->device != current()) return kInvalidHandle;
  if (stream && stream->capture)
    return stream->capture->is_invalid ? kCaptureInvalidated : (stream->capture->graph.push_back(launch), kOk);
  if (is_unusable(stream)) return kWhileCapturing;
  return log("kernel"), queue_of(stream).push_back([=] { run(launch, false); }), kOk;
}

int cudaStreamBeginCapture(Stream* stream, CaptureMode mode) {
  {
    LOCKED;
    if (!stream || stream->capture) return kWhileCapturing;
    stream->capture.reset(new Capture{mode, std::this_thread::get_id()});
  }
  return usleep(1000 * atoi(setting("EMULATOR_RECORDING_MS"))), kOk;
}

int cudaStreamEndCapture(Stream* stream, Graph** graph) {
  LOCKED;
  std::unique_ptr<Capture> capture = std::move(stream->capture);
  *graph = capture->is_invalid ? nullptr : new Graph(capture->graph);
  return *graph ? kOk : kCaptureInvalidated;
}

int cudaGraphInstantiate(Graph** executable, Graph* graph, unsigned long long) {
  return graph ? *executable = new Graph(*graph), kOk : kInvalidValue;
}

int cudaGraphDestroy(Graph* graph) { return delete graph, kOk; }
int cudaGraphExecDestroy(Graph* graph) { return delete graph, kOk; }

// Threads and blocks go the other way here, so that two calls of a module try both orders.
int cudaGraphLaunch(Graph* graph, Stream* stream) {
  LOCKED;
  if (is_unusable(stream)) return kWhileCapturing;
  for (const Launch& launch : *graph) queue_of(stream).push_back([=] { run(launch, true); });
  return log("graph"), kOk;
}

int cudaStreamCreateWithFlags(Stream** stream, unsigned is_non_blocking) {
  LOCKED;
  return streams.insert(*stream = new Stream{current(), !is_non_blocking}), kOk;
}

int cudaStreamDestroy(Stream* stream) {
  LOCKED;
  if (!stream->is_blocking) finish(queue_of(stream));
  return streams.erase(stream), delete stream, kOk;
}

int cudaStreamSynchronize(Stream* stream) {
  LOCKED;
  if (is_forbidden() || is_unusable(stream)) return kWhileCapturing;
  return log("synchronise"), finish(queue_of(stream)), kOk;
}

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  enum { kThreads = 1, kShared = 8, kWarpSize = 10, kMultiprocessors = 16, kMajor = 75, kMinor = 76 };
  int arch = archs().at(device);
  const std::map<int, int> known = {{kThreads, 1024},       {kShared, 48 << 10}, {kWarpSize, 32},
                                    {kMultiprocessors, 16}, {kMajor, arch / 10}, {kMinor, arch % 10}};
  return known.count(attribute) ? *value = known.at(attribute), kOk : kInvalidValue;
}

int cudaSetDevice(unsigned device) {
  if (device >= archs().size()) return kInvalidValue;
  return depth = std::max(depth, 1), contexts[depth - 1] = device, kOk;
}

int cudaGetDeviceCount(int* count) { return (*count = archs().size()) ? kOk : kNoDevice; }
int cudaMemGetInfo(size_t* available, size_t* total) { return log("ask"), *available = *total = size_t(8) << 30, kOk; }
int cudaGetDevice(int* device) { return *device = current(), kOk; }
int cuDeviceGetName(char* name, int size, int) { return strncpy(name, "Emulator", size), kOk; }
int cudaStreamCreate(Stream** stream) { return cudaStreamCreateWithFlags(stream, 0); }
int cuModuleUnload(void*) { return kOk; }
int cudaGetLastError() { return kOk; }
int cudaPeekAtLastError() { return kOk; }

const char* cudaGetErrorName(int status) {
  if (status == kNoBinaryForGpu) return "CUDA_ERROR_NO_BINARY_FOR_GPU";
  return status >= kWhileCapturing ? "not allowed while capturing" : "refused";
}
const char* cudaGetErrorString(int status) {
  return status == kNoBinaryForGpu ? "no kernel image is available for execution on the device" : cudaGetErrorName(status);
}
int cuGetErrorName(int status, const char** name) { return *name = cudaGetErrorName(status), kOk; }
int cuGetErrorString(int status, const char** text) { return *text = cudaGetErrorString(status), kOk; }

// The driver's own interface, which Runner uses. A context is its device's number plus 1.
int cuInit(unsigned) { return archs().empty() ? kNoDevice : kOk; }
int cuDeviceGet(int* device, unsigned number) { return *device = number, number < archs().size() ? kOk : kInvalidValue; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = device + 1, kOk; }
int cuCtxPushCurrent_v2(intptr_t context) { return contexts[depth++] = context - 1, kOk; }
int cuCtxPopCurrent_v2(intptr_t* context) { return depth ? *context = contexts[--depth] + 1, kOk : kInvalidContext; }
int cuThreadExchangeStreamCaptureMode(CaptureMode* mode) { return std::swap(*mode, thread_mode), kOk; }

// Unlike the runtime library, it does not choose a context for a thread that has none.
#define IN_CONTEXT(name, parameters, call) \
  int name parameters { return depth ? call : kInvalidContext; }
IN_CONTEXT(cuStreamCreate, (Stream** stream, unsigned flags), cudaStreamCreateWithFlags(stream, flags))
IN_CONTEXT(cuStreamDestroy_v2, (Stream* stream), cudaStreamDestroy(stream))
IN_CONTEXT(cuStreamSynchronize, (Stream* stream), cudaStreamSynchronize(stream))
IN_CONTEXT(cuStreamBeginCapture_v2, (Stream* stream, CaptureMode mode), cudaStreamBeginCapture(stream, mode))
IN_CONTEXT(cuStreamEndCapture, (Stream* stream, Graph** graph), cudaStreamEndCapture(stream, graph))
IN_CONTEXT(cuGraphInstantiateWithFlags, (Graph** made, Graph* graph, uint64_t), cudaGraphInstantiate(made, graph, 0))
IN_CONTEXT(cuGraphDestroy, (Graph* graph), cudaGraphDestroy(graph))
IN_CONTEXT(cuGraphExecDestroy, (Graph* graph), cudaGraphExecDestroy(graph))
IN_CONTEXT(cuGraphLaunch, (Graph* graph, Stream* stream), cudaGraphLaunch(graph, stream))
IN_CONTEXT(cuMemAlloc_v2, (char** pointer, size_t size), allocate(pointer, size, current()))
IN_CONTEXT(cuMemAllocHost_v2, (char** pointer, size_t size), allocate(pointer, size, kHost))
IN_CONTEXT(cuMemFree_v2, (char* pointer), release(pointer))
IN_CONTEXT(cuMemFreeHost, (char* pointer), release(pointer))
IN_CONTEXT(cuMemcpyHtoDAsync_v2, (char* to, char* from, size_t size, Stream* stream),
           cudaMemcpyAsync(to, from, size, kToDevice, stream))
IN_CONTEXT(cuMemcpyDtoHAsync_v2, (char* to, char* from, size_t size, Stream* stream),
           cudaMemcpyAsync(to, from, size, kToHost, stream))

int cuMemsetD32Async(unsigned* words, unsigned value, size_t count, Stream* stream) {
  LOCKED;
  if (is_unusable(stream)) return kWhileCapturing;
  if (device_of(reinterpret_cast<char*>(words), 4 * count) != current()) return kInvalidValue;
  return queue_of(stream).push_back([=] { std::fill_n(words, count, value); }), kOk;
}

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
