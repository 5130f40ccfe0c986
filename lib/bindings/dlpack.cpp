#include "lib/bindings/dlpack.h"

#include <algorithm>
#include "formats/support/fail.h"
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
    case DType::float4_e2m1fn_x2: return 17;
    default:
      return is_complex(dtype)                                           ? 5
             : is_floating(dtype)                                        ? 2
             : info(dtype).format.encoding == Encoding::unsigned_integer ? 1
                                                                         : 0;
  }
}

uint16_t lanes_of(DType dtype) { return dtype == DType::float4_e2m1fn_x2 ? 2 : 1; }
uint8_t lane_bits_of(DType dtype) { return static_cast<uint8_t>(size_of(dtype) * 8 / lanes_of(dtype)); }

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
                               .bits = lane_bits_of(dtype),
                               .lanes = lanes_of(dtype),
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

TensorView view_of(const std::string& name, const DLTensor& tensor) {
  constexpr int32_t kCpu = 1, kCuda = 2, kPinned = 3, kManaged = 13;
  const auto* type = std::ranges::find_if(kDTypes, [&](const DTypeInfo& known) {
    return dlpack_type_code(known.dtype) == tensor.type_code && lane_bits_of(known.dtype) == tensor.bits &&
           lanes_of(known.dtype) == tensor.lanes;
  });
  if (type == kDTypes.end())
    fail_invalid("{}: its DLPack type {} of {} bits is not one that pt2kit knows", printable(name), tensor.type_code,
                 tensor.bits);
  const bool is_on_gpu = tensor.device_type == kCuda || tensor.device_type == kManaged;
  if (!is_on_gpu && tensor.device_type != kCpu && tensor.device_type != kPinned)
    fail_device("{}: it is on neither the CPU nor a CUDA device; move it to one", printable(name));
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr))
    fail_usage("{}: it has no shape", printable(name));
  const auto numbers = [&](const int64_t* first) {
    return first == nullptr ? Shape() : Shape(first, first + tensor.ndim);
  };
  return {.name = name,
          .dtype = std::string(type->name),
          .shape = numbers(tensor.shape),
          .data = tensor.data == nullptr ? nullptr : static_cast<const std::byte*>(tensor.data) + tensor.byte_offset,
          .strides = numbers(tensor.strides),
          .device = is_on_gpu ? fmt::format("cuda:{}", tensor.device_id) : "cpu"};
}

DLManagedTensor* export_unversioned(const ResidentTensor& tensor) { return export_as<DLManagedTensor>(tensor); }

DLManagedTensorVersioned* export_versioned(const ResidentTensor& tensor) {
  auto* managed = export_as<DLManagedTensorVersioned>(tensor);
  managed->major = 1;
  managed->minor = 1;
  return managed;
}

}  // namespace pt2kit
