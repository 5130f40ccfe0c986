// Every function of the CUDA runtime that pt2kit calls. One that is missing here brings in the real library, and the
// link then fails on the names that both define.

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include <utility>

#include "formats/support/fail.h"
#include "gpu/cuda_kernels.h"
#include "tests/cuda_double/machine.h"

namespace pt2kit::test {

CudaMachine& cuda_machine() {
  static auto* const machine = new CudaMachine;  // Never destroyed, since tensors may be freed at exit.
  return *machine;
}

namespace {

thread_local SimulatedDevice* context = nullptr;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

int index_of(const SimulatedDevice* gpu) { return gpu == cuda_machine().gpus[1].get() ? 1 : 0; }

void choose_gpu(int index) {
  context = cuda_machine().gpus.at(static_cast<size_t>(index)).get();
  cuda_machine().contexts |= 1U << index;
}

/// As in the real runtime, a thread that has chosen none gets a context on GPU 0.
SimulatedDevice& current_gpu() {
  if (context == nullptr) choose_gpu(0);
  return *context;
}

SimulatedStream& stream_of(cudaStream_t stream) {
  SimulatedDevice& gpu = current_gpu();
  return const_cast<SimulatedStream&>(gpu.stream_of(stream == cudaStreamPerThread ? nullptr : stream));
}

/// A stream that takes work only from a thread whose current GPU is its own.
SimulatedStream& own_stream(cudaStream_t handle) {
  SimulatedStream& stream = stream_of(handle);
  if (&stream.device != &current_gpu()) fail_invalid("the stream is not the current device's");
  return stream;
}

bool is_struck(std::string_view function) {
  CudaMachine& machine = cuda_machine();
  const std::lock_guard lock(machine.mutex);
  if ((!machine.failing_function.empty() && function != machine.failing_function) || machine.calls_until_failure-- != 0)
    return false;
  machine.last_failed_function = function;
  return true;
}

/// A call that does nothing when it fails.
template <typename Work>
cudaError_t call(std::string_view function, const Work& work) {
  if (is_struck(function)) return cudaErrorUnknown;
  try {
    work();
    return cudaSuccess;
  } catch (const std::exception& error) {
    if (current_error().kind() == ErrorKind::out_of_memory) return cudaErrorMemoryAllocation;
    fmt::print(stderr, "{}: {}\n", function, error.what());
    return cudaErrorInvalidValue;
  }
}

/// A call that does its work, and may then report an earlier fault, as waiting and freeing do.
template <typename Work>
cudaError_t call_then_report(std::string_view function, const Work& work) {
  work();
  return call(function, [] {});
}

void keep(void** address, const Allocation& memory) {
  const std::lock_guard lock(cuda_machine().mutex);
  cuda_machine().allocations[*address = memory.get()] = memory;
}

void let_go(void* address) {
  const std::lock_guard lock(cuda_machine().mutex);
  cuda_machine().allocations.erase(address);
}

/// Whether it was not loaded before.
bool load_kernel(const void* entry) {
  const int gpu = index_of(&current_gpu());
  const std::lock_guard lock(cuda_machine().mutex);
  return cuda_machine().loaded_kernels.emplace(gpu, entry).second;
}

template <size_t... kIndices>
Kernel kernel_at(const void* entry, const void* body, std::index_sequence<kIndices...> /*all*/) {
  Kernel kernel;
  const auto consider = [&]<size_t kIndex>() {
    if (kernel_entries()[kIndex] == entry)
      kernel = *static_cast<const std::variant_alternative_t<kIndex, Kernel>*>(body);
  };
  (consider.template operator()<kIndices>(), ...);
  return kernel;
}

int get_context(void** found) {
  *found = context;
  return 0;
}

int set_context(void* given) {
  context = static_cast<SimulatedDevice*>(given);
  return 0;
}

void* driver_function(std::string_view name) {
  return name == "cuCtxGetCurrent"   ? reinterpret_cast<void*>(get_context)
         : name == "cuCtxSetCurrent" ? reinterpret_cast<void*>(set_context)
                                     : nullptr;
}

}  // namespace
}  // namespace pt2kit::test

using namespace pt2kit;
using namespace pt2kit::test;

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): CUDA names these.
extern "C" {

// What nvcc's code calls when it is loaded. The kernels' bodies run from their source, so there is nothing to register.
void** __cudaRegisterFatBinary() { return nullptr; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
// These serve only launches with <<<>>>, which pt2kit has none of.
void __cudaInitModule() { std::abort(); }
void __cudaPopCallConfiguration() { std::abort(); }
void __cudaGetKernel() { std::abort(); }
void __cudaLaunchKernel() { std::abort(); }

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaErrorUnknown ? "cudaErrorUnknown" : "cudaErrorInvalidValue";
}
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorUnknown ? "an injected failure" : "invalid argument";
}

// The double's driver is the oldest that pt2kit supports, and refuses a newer version than its own.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned version,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*status*/) {
  return call(__func__, [&] {
    if (version > 12000) fail_invalid("the driver is older than version {}", version);
    *address = driver_function(name);
  });
}

#if CUDART_VERSION < 12050
cudaError_t cudaGetDriverEntryPoint(const char* name, void** address, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPointByVersion(name, address, 12000, flags, status);
}
#endif

cudaError_t cudaGetDeviceCount(int* count) {
  return call(__func__, [&] { *count = CudaMachine::kGpus; });
}

cudaError_t cudaGetDevice(int* index) {
  return call(__func__, [&] { *index = index_of(context); });
}

cudaError_t cudaSetDevice(int index) {
  return call(__func__, [&] { choose_gpu(index); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*index*/) {
  return call(__func__, [&] {
    *properties = {};
    std::ranges::copy(std::string_view("a double, not a GPU"), properties->name);
    properties->major = 9;
    properties->multiProcessorCount = 2;
    properties->maxThreadsPerMultiProcessor = 512;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return call(__func__, [&] { std::swap(*mode, capture_mode); });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call(__func__, [&] {
    *free = current_gpu().free_bytes();
    *total = current_gpu().capacity;
  });
}

cudaError_t cudaMalloc(void** address, size_t size) {
  return call(__func__, [&] { keep(address, current_gpu().allocate(size)); });
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned /*flags*/) {
  return call(__func__, [&] { keep(address, current_gpu().allocate_pinned(size)); });
}

cudaError_t cudaFree(void* address) {
  return call_then_report(__func__, [&] { let_go(address); });
}

cudaError_t cudaFreeHost(void* address) {
  return call_then_report(__func__, [&] { let_go(address); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return call(__func__, [&] {
    auto* const made = new SimulatedStream(current_gpu());
    made->is_blocking = (flags & cudaStreamNonBlocking) == 0;
    made->is_urgent = priority < 0;
    *stream = reinterpret_cast<cudaStream_t>(made);
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call_then_report(__func__, [&] { delete reinterpret_cast<SimulatedStream*>(stream); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call_then_report(__func__, [&] { stream_of(stream).wait(); });
}

cudaError_t cudaDeviceSynchronize() {
  return call_then_report(__func__, [&] { current_gpu().wait_for_all(); });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* number,
                                     cudaGraph_t* /*graph*/, const cudaGraphNode_t** /*nodes*/,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edges*/,
#endif
                                     size_t* /*count*/) {
  return call(__func__, [&] {
    const std::optional<uint64_t> capture = stream_of(stream).capture;
    *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    *number = capture.value_or(0);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return call(__func__, [&] { own_stream(stream).follow(*reinterpret_cast<SimulatedEvent*>(event)); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call(__func__, [&] { *event = reinterpret_cast<cudaEvent_t>(new SimulatedEvent(current_gpu())); });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call_then_report(__func__, [&] { delete reinterpret_cast<SimulatedEvent*>(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call(__func__, [&] { reinterpret_cast<SimulatedEvent*>(event)->record(&stream_of(stream)); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call_then_report(__func__, [&] { reinterpret_cast<SimulatedEvent*>(event)->wait(); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return is_struck(__func__)                                      ? cudaErrorUnknown
         : reinterpret_cast<SimulatedEvent*>(event)->has_passed() ? cudaSuccess
                                                                  : cudaErrorNotReady;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  return call(__func__,
              [&] { own_stream(stream).copy(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), size); });
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream) {
  return call(__func__, [&] {
    if (value != 0) fail_invalid("the double only clears memory");
    own_stream(stream).zero(static_cast<std::byte*>(address), size);
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, const void* entry) {
  return call(__func__, [&] { load_kernel(entry); });
}

cudaError_t cudaLaunchKernel(const void* entry, dim3 grid, dim3 block, void** arguments, size_t /*shared*/,
                             cudaStream_t stream) {
  return call(__func__, [&] {
    if (block.x != kBlockThreads) fail_invalid("a block has {} threads", block.x);
    cuda_machine().lazy_loads += load_kernel(entry) ? 1 : 0;
    own_stream(stream).launch(kernel_at(entry, arguments[0], std::make_index_sequence<std::variant_size_v<Kernel>>()),
                              grid.x);
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)
