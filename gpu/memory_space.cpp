#include "gpu/memory_space.h"

#include "formats/support/fail.h"
#include "gpu/accelerator.h"

namespace pt2kit {

std::shared_ptr<MemorySpace> open_space(const Device& device, unsigned threads) {
  if (device.is_cpu()) return make_host_space();
  if (!device.is_cuda())
    fail_usage("weights cannot be loaded onto {}; choose cpu or cuda with --device", printable(device.text()));
  return make_device_space(open_cuda(device.ordinal()), threads);
}

std::string with_current_gpu(const std::string& device) {
  return device == "cuda" ? fmt::format("cuda:{}", current_cuda_index()) : device;
}

}  // namespace pt2kit
