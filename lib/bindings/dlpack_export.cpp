#include "lib/bindings/dlpack_export.h"

#include "formats/tensor/device.h"
#include "formats/tensor/dtype.h"
#include "formats/tensor/layout.h"

namespace pt2kit {
namespace {

uint8_t dlpack_type_code(DType dtype) {
  switch (dtype) {
    case DType::boolean: return 6;
    case DType::bfloat16: return 4;
    case DType::float8_e4m3fn: return 10;
    case DType::float8_e4m3fnuz: return 11;
    case DType::float8_e5m2: return 12;
    case DType::float8_e5m2fnuz: return 13;
    case DType::float8_e8m0fnu: return 14;
    default:
      return is_complex(dtype)                                           ? 5
             : is_floating(dtype)                                        ? 2
             : info(dtype).format.encoding == Encoding::unsigned_integer ? 1
                                                                         : 0;
  }
}

template <typename Managed>
Managed* export_as(const ResidentTensor& tensor) {
  struct Holder {
    ResidentTensor tensor;
    Managed managed = {};
  };
  const DType dtype = find_dtype(&DTypeInfo::name, tensor.dtype).value_or(DType::uint8);
  const auto [type, index] = dlpack_device(tensor);
  auto* holder = new Holder{tensor};
  holder->managed.dl_tensor = {.data = element_count(tensor.shape) == 0 ? nullptr : tensor.data.get(),
                               .device_type = type,
                               .device_id = index,
                               .ndim = static_cast<int32_t>(tensor.shape.size()),
                               .type_code = dlpack_type_code(dtype),
                               .bits = static_cast<uint8_t>(size_of(dtype) * 8),
                               .lanes = 1,
                               .shape = holder->tensor.shape.data(),
                               .strides = holder->tensor.strides.data(),
                               .byte_offset = 0};
  holder->managed.manager_ctx = holder;
  holder->managed.deleter = [](Managed* self) { delete static_cast<Holder*>(self->manager_ctx); };
  return &holder->managed;
}

}  // namespace

std::pair<int32_t, int32_t> dlpack_device(const ResidentTensor& tensor) {
  const Device device = parse_target_device(tensor.device);
  return {device.is_cpu() ? 1 : 2, device.ordinal()};
}

DLManagedTensor* export_unversioned(const ResidentTensor& tensor) { return export_as<DLManagedTensor>(tensor); }

DLManagedTensorVersioned* export_versioned(const ResidentTensor& tensor) {
  auto* managed = export_as<DLManagedTensorVersioned>(tensor);
  managed->major = 1;
  managed->minor = 1;
  return managed;
}

}  // namespace pt2kit
