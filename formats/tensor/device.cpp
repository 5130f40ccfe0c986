#include "formats/tensor/device.h"

#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {

std::string Device::text() const { return is_cpu() || is_meta() ? type : fmt::format("{}:{}", type, ordinal()); }

std::optional<Device> parse_device(std::string_view text) {
  constexpr int64_t kLargestIndex = 127;  // PyTorch keeps the index in an int8.
  for (const std::string_view type : {"cpu", "cuda", "meta", "mps", "xpu", "mtia", "hpu", "xla"}) {
    if (!text.starts_with(type)) continue;
    std::string_view rest = text.substr(type.size());
    if (rest.empty()) return Device{std::string(type)};
    if (rest.starts_with(':')) rest.remove_prefix(1);
    const auto index = parse_integer(rest);
    if (index && *index >= 0 && *index <= kLargestIndex) return Device{std::string(type), static_cast<int>(*index)};
  }
  return std::nullopt;
}

Device parse_target_device(std::string_view text) {
  const auto device = parse_device(text);
  if (!device || !(device->is_cpu() || device->is_cuda())) {
    fail_usage("'{}' is not a device that weights can go to: expected cpu, cuda or cuda:N", text);
  }
  return {device->type, device->is_cpu() ? -1 : device->ordinal()};
}

}  // namespace pt2kit
