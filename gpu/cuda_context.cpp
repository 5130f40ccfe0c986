#include "gpu/cuda_context.h"

#include "formats/support/fail.h"

namespace pt2kit {
namespace {

template <typename Function>
void find_in_driver(const char* name, Function*& function, int index) {
  void* address = nullptr;
#if CUDART_VERSION >= 12050
  // A driver refuses a version that is newer than its own, so this asks for the one that introduced both functions.
  const cudaError_t status = cudaGetDriverEntryPointByVersion(name, &address, 4000, cudaEnableDefault, nullptr);
#else
  const cudaError_t status = cudaGetDriverEntryPoint(name, &address, cudaEnableDefault, nullptr);
#endif
  CudaContext::check(status == cudaSuccess && address == nullptr ? cudaErrorSymbolNotFound : status, index,
                     fmt::format("find {} in the driver", name));
  function = reinterpret_cast<Function*>(address);
}

}  // namespace

ThreadContexts::ThreadContexts(int index) {
  find_in_driver("cuCtxGetCurrent", get_, index);
  find_in_driver("cuCtxSetCurrent", set_, index);
}

void* ThreadContexts::current() const {
  void* context = nullptr;
  get_(&context);
  return context;
}

void CudaContext::check(cudaError_t status, int index, std::string_view action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // This clears the error, unless the context is lost for good.
  const Failure failure = status == cudaErrorMemoryAllocation ? fail_out_of_memory : fail_device;
  failure("cuda:{}: cannot {}: {} ({})", index, action, cudaGetErrorString(status), cudaGetErrorName(status));
}

CudaContext::Visit::Visit(const CudaContext& context) noexcept
    : contexts(context.contexts_), previous(contexts.current()), status(cudaSetDevice(context.index_)) {
  // While a server captures a CUDA graph, an allocation in any thread that is not relaxed fails and spoils the capture.
  if (status == cudaSuccess) status = cudaThreadExchangeStreamCaptureMode(&capture_mode);
}

CudaContext::Visit::~Visit() {
  if (status == cudaSuccess && cudaThreadExchangeStreamCaptureMode(&capture_mode) != cudaSuccess) cudaGetLastError();
  contexts.restore(previous);
}

}  // namespace pt2kit
