#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

namespace pt2kit {

/// The driver's calls that get and set a thread's context. The runtime has none that can leave a thread without one.
class ThreadContexts {
 public:
  /// Fails if there is no driver.
  explicit ThreadContexts(int index);

  /// The calling thread's context, or null if the thread has not used a GPU yet.
  void* current() const;
  void restore(void* context) const { set_(context); }

 private:
  int (*get_)(void**) = nullptr;
  int (*set_)(void*) = nullptr;
};

/// Makes the runtime's calls on one GPU, from any thread, and leaves that thread as it was.
class CudaContext {
 public:
  explicit CudaContext(int index) : index_(index), contexts_(index) {}

  /// `call` returns a status, and `action` completes "cannot ..." if that is a failure.
  template <typename Call>
  void run(std::string_view action, const Call& call) const {
    const Visit visit(*this);
    check(visit.status, index_, "use the device");
    check(call(), index_, action);
  }

  /// Makes a call from a destructor, which cannot report a failure. Such calls fail only once the context is lost,
  /// which frees everything.
  template <typename Call>
  void release(const Call& call) const noexcept {
    const Visit visit(*this);
    if (call() != cudaSuccess || visit.status != cudaSuccess) cudaGetLastError();
  }

  static void check(cudaError_t status, int index, std::string_view action);

 private:
  /// Restoring the thread through cudaSetDevice would create a context on GPU 0 in every process that had none.
  struct Visit {
    explicit Visit(const CudaContext& context) noexcept;
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit();

    const ThreadContexts& contexts;
    void* previous;
    cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeRelaxed;
    cudaError_t status;
  };

  int index_;
  ThreadContexts contexts_;
};

}  // namespace pt2kit
