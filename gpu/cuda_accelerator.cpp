#include "formats/support/fail.h"
#include "formats/support/machine.h"
#include "formats/support/text.h"
#include "gpu/accelerator.h"
#include "gpu/cuda_context.h"
#include "gpu/cuda_kernels.h"

namespace pt2kit {
namespace {

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(const CudaContext& context) : context_(context) {
    context_.run("create an event", [&] { return cudaEventCreateWithFlags(&event_, cudaEventDisableTiming); });
  }
  ~CudaEvent() override {
    context_.release([&] { return cudaEventDestroy(event_); });
  }

  cudaEvent_t handle() const { return event_; }

  void record(ReaderStream stream) override {
    context_.run("follow the reader's stream",
                 [&] { return cudaEventRecord(event_, static_cast<cudaStream_t>(stream)); });
  }

  bool has_passed() const override {
    cudaError_t status = cudaSuccess;
    context_.run("ask after a reader's work", [&] {
      status = cudaEventQuery(event_);
      return status == cudaErrorNotReady ? cudaSuccess : status;
    });
    return status == cudaSuccess;
  }

  void wait() const override {
    context_.run("wait for a reader's work", [&] { return cudaEventSynchronize(event_); });
  }

 private:
  CudaContext context_;
  cudaEvent_t event_ = nullptr;
};

class CudaStream final : public RawStream {
 public:
  // The stream is non-blocking, so that it neither waits for nor holds up a server's work on the default stream.
  CudaStream(const CudaContext& context, Priority priority) : context_(context) {
    const int number = priority == Priority::highest ? -100 : 0;  // CUDA clamps the priority to the device's range.
    context_.run("create a stream",
                 [&] { return cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, number); });
  }
  ~CudaStream() override {
    context_.release([&] { return cudaStreamSynchronize(stream_); });
    context_.release([&] { return cudaStreamDestroy(stream_); });
  }

  void copy(std::byte* to, const std::byte* from, size_t size) override {
    context_.run("copy memory", [&] { return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream_); });
  }
  void zero(std::byte* device, size_t size) override {
    context_.run("clear memory", [&] { return cudaMemsetAsync(device, 0, size, stream_); });
  }
  void launch(const Kernel& kernel, uint32_t blocks) override {
    void* body = const_cast<void*>(std::visit([](const auto& any) -> const void* { return &any; }, kernel));
    context_.run("launch a kernel", [&] {
      return cudaLaunchKernel(kernel_entries()[kernel.index()], dim3(blocks), dim3(kBlockThreads), &body, 0, stream_);
    });
  }
  void follow(const Event& event) override {
    context_.run("queue behind a reader's work", [&] {
      return cudaStreamWaitEvent(stream_, static_cast<const CudaEvent&>(event).handle(), cudaEventWaitDefault);
    });
  }
  void wait() override {
    context_.run("finish queued work", [&] { return cudaStreamSynchronize(stream_); });
  }

 private:
  CudaContext context_;
  cudaStream_t stream_ = nullptr;
};

class CudaAccelerator final : public Accelerator {
 public:
  explicit CudaAccelerator(int index) : index_(index), context_(index) {
    context_.run("describe the device", [&] { return cudaGetDeviceProperties(&properties_, index); });
    if (std::pair(properties_.major, properties_.minor) < std::pair(7, 5)) {
      fail_device("cuda:{} ({}) has compute capability {}.{}, and pt2kit needs 7.5 or later", index, properties_.name,
                  properties_.major, properties_.minor);
    }
    // CUDA loads a kernel at its first use, and may wait for the whole device to do that. Asking for a kernel's
    // attributes counts as a use.
    for (const void* entry : kernel_entries()) {
      cudaFuncAttributes attributes{};
      context_.run("load a kernel", [&] { return cudaFuncGetAttributes(&attributes, entry); });
    }
  }

  std::string description() const override { return properties_.name; }
  int number() const override { return index_; }
  uint32_t resident_blocks() const override {
    return static_cast<uint32_t>(properties_.multiProcessorCount * properties_.maxThreadsPerMultiProcessor) /
           kBlockThreads;
  }

  uint64_t free_bytes() const override {
    size_t free = 0;
    size_t total = 0;
    context_.run("ask for free memory", [&] { return cudaMemGetInfo(&free, &total); });
    return free;
  }
  uint64_t pinnable_bytes() const override { return available_memory_bytes(); }

  Allocation allocate(size_t size) override {
    void* memory = nullptr;
    context_.run(fmt::format("allocate {} bytes", size), [&] { return cudaMalloc(&memory, size); });
    return owned(memory, cudaFree);
  }

  // A 64-bit process has one address space for the host and its GPUs, so kernels take this pointer as it is.
  Allocation allocate_pinned(size_t size) override {
    void* memory = nullptr;
    context_.run(fmt::format("pin {} bytes of host memory", size),
                 [&] { return cudaHostAlloc(&memory, size, cudaHostAllocMapped); });
    return owned(memory, cudaFreeHost);
  }

  std::unique_ptr<RawStream> make_stream(Priority priority) override {
    return std::make_unique<CudaStream>(context_, priority);
  }
  std::unique_ptr<Event> make_event() override { return std::make_unique<CudaEvent>(context_); }

  std::optional<uint64_t> capture_of(ReaderStream stream) const override {
    unsigned long long number = 0;
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    context_.run("ask about the reader's stream", [&] {
      const cudaError_t status = cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &capture, &number);
      if (status != cudaErrorStreamCaptureImplicit) return status;
      // The default stream takes no work while a blocking stream is captured.
      capture = cudaStreamCaptureStatusActive;
      cudaGetLastError();
      return cudaSuccess;
    });
    return capture == cudaStreamCaptureStatusNone ? std::nullopt : std::optional<uint64_t>(number);
  }

  bool is_per_thread(ReaderStream stream) const override {
    return stream == cudaStreamPerThread;  // NOLINT(performance-no-int-to-ptr)
  }

  void wait_for_all() override { context_.run("wait for the device", cudaDeviceSynchronize); }

 private:
  Allocation owned(void* memory, cudaError_t (*free)(void*)) const {
    return {static_cast<std::byte*>(memory),
            [context = context_, free](std::byte* address) { context.release([&] { return free(address); }); }};
  }

  int index_;
  CudaContext context_;
  cudaDeviceProp properties_{};
};

bool means_no_gpu(cudaError_t status) {
  return status == cudaErrorInsufficientDriver || status == cudaErrorStubLibrary || status == cudaErrorNoDevice;
}

/// This process's number on its machine, from torchrun, Open MPI, MPICH or srun.
int64_t local_rank() {
  for (const char* name : {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}) {
    const char* text = secure_getenv(name);
    if (const auto rank = parse_integer(text != nullptr ? text : ""); rank && *rank >= 0) return *rank;
  }
  return 0;
}

void check_gpu_is_there(int index) {
  int count = 0;  // With no driver, the call leaves the count unwritten.
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (means_no_gpu(status)) {
    fail_device("cuda:{} is not available: {}. Writing an archive for it with -o needs no GPU", index,
                status == cudaErrorNoDevice
                    ? "no GPU is visible"
                    : fmt::format("there is no NVIDIA driver for CUDA {}", CUDART_VERSION / 1000));
  }
  CudaContext::check(status, index, "count the GPUs");
  if (index >= count)
    fail_device("cuda:{} is not available: this machine shows {}", index, counted(static_cast<uint64_t>(count), "GPU"));
}

}  // namespace

std::shared_ptr<Accelerator> open_cuda(int index) {
  check_gpu_is_there(index);
  return std::make_shared<CudaAccelerator>(index);
}

int cuda_capability(int index) {
  check_gpu_is_there(index);
  cudaDeviceProp properties{};
  CudaContext::check(cudaGetDeviceProperties(&properties, index), index, "describe the device");
  return properties.major * 10 + properties.minor;
}

int current_cuda_index() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (means_no_gpu(status)) return 0;
  CudaContext::check(status, 0, "count the GPUs");
  // A launcher may show each rank just its own GPU.
  if (ThreadContexts(0).current() == nullptr) return static_cast<int>(local_rank() % std::max(count, 1));
  int index = 0;
  CudaContext::check(cudaGetDevice(&index), 0, "ask for the current device");
  return index;
}

}  // namespace pt2kit
