#include "formats/tensor/dtype.h"

namespace pt2kit {

DType component_of(DType dtype) {
  switch (dtype) {
    case DType::complex32: return DType::float16;
    case DType::complex64: return DType::float32;
    case DType::complex128: return DType::float64;
    default: return dtype;
  }
}

std::optional<DType> find_dtype(std::string_view DTypeInfo::* column, std::string_view value) {
  for (const DTypeInfo& row : kDTypes) {
    if (!value.empty() && row.*column == value) return row.dtype;
  }
  return std::nullopt;
}

std::optional<DType> dtype_from_schema(int64_t code) {
  for (const DTypeInfo& row : kDTypes) {
    if (row.schema_code == code && code != kNoSchemaCode) return row.dtype;
  }
  return std::nullopt;
}

}  // namespace pt2kit
