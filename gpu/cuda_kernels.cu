#include "gpu/cuda_kernels.h"

namespace pt2kit {
namespace {

struct CudaBlock {
  uint32_t index;
  uint32_t count;

  template <typename T>
  struct PerThread {
    T own;
    __device__ __forceinline__ T& operator[](uint32_t /*thread*/) { return own; }
  };

  template <typename Phase>
  __device__ __forceinline__ void each(const Phase& phase) const {
    phase(threadIdx.x);
    __syncthreads();
  }
};

// __grid_constant__ lets a body index its arrays where the arguments lie, instead of in a copy for each thread. Without
// a number of blocks to fit, the compiler spills a few registers to fit one more.
template <typename Body>
__global__ void __launch_bounds__(kBlockThreads, 2) run_body(const __grid_constant__ Body body) {
  using Shared = typename Body::Shared;
  // The shared memory is declared as bytes, since it may not have a constructor.
  __shared__ alignas(Shared) std::byte shared[sizeof(Shared)];
  body.run(CudaBlock{blockIdx.x, gridDim.x}, *reinterpret_cast<Shared*>(shared));
}

template <typename... Bodies>
KernelEntries entries_of(const std::variant<Bodies...>* /*kernels*/) {
  return {reinterpret_cast<const void*>(run_body<Bodies>)...};
}

}  // namespace

const KernelEntries& kernel_entries() {
  static const KernelEntries entries = entries_of(static_cast<const Kernel*>(nullptr));
  return entries;
}

}  // namespace pt2kit
