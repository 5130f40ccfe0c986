#include "formats/support/fail.h"
#include "gpu/accelerator.h"

namespace pt2kit {

std::shared_ptr<Accelerator> open_cuda(int index) {
  fail_device(
      "cuda:{} is not available: this pt2kit was built without the CUDA Toolkit. Writing an archive for it with -o "
      "needs no GPU",
      index);
}

int cuda_capability(int index) {
  fail_device("this pt2kit was built without the CUDA Toolkit, and cannot see cuda:{}", index);
}

int current_cuda_index() { return 0; }

}  // namespace pt2kit
