#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace pt2kit {

enum class DType : uint8_t {
  boolean,
  uint8,
  int8,
  uint16,
  int16,
  uint32,
  int32,
  uint64,
  int64,
  float8_e4m3fn,
  float8_e5m2,
  float8_e4m3fnuz,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  float16,
  bfloat16,
  float32,
  float64,
  float4_e2m1fn_x2,  // Two floats of four bits. Their byte is moved and compared, and never read as numbers.
  complex32,
  complex64,
  complex128,
};

enum class Encoding : uint8_t {
  boolean,
  unsigned_integer,
  signed_integer,
  ieee,           // Infinities and NaNs in the top exponent.
  finite,         // No infinity; all ones is NaN.
  unsigned_zero,  // The format has no infinity, and the bits of negative zero are NaN.
  exponent_only,  // A power of two with no sign; all ones is NaN.
  complex,
};

/// How the bits of one element stand for a number. Plain data, so that GPU kernels take it by value.
struct NumberFormat {
  Encoding encoding = Encoding::boolean;
  uint32_t bytes = 1;
  uint32_t mantissa_bits = 0;
  uint32_t bias = 0;
};

constexpr int kNoSchemaCode = -1;

struct DTypeInfo {
  DType dtype;
  std::string_view name;              // As PyTorch prints it.
  int schema_code;                    // In graphs and weight configs.
  std::string_view safetensors_name;  // The name is empty if that format lacks the dtype.
  std::string_view storage_class;     // In torch.save files; empty where they use an untyped storage.
  NumberFormat format;
};

/// The rows are in the order of the enum. The table is in this header so that kernels can be compiled for one dtype.
inline constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {DType::boolean, "bool", 12, "BOOL", "BoolStorage", {Encoding::boolean, 1}},
    {DType::uint8, "uint8", 1, "U8", "ByteStorage", {Encoding::unsigned_integer, 1}},
    {DType::int8, "int8", 2, "I8", "CharStorage", {Encoding::signed_integer, 1}},
    {DType::uint16, "uint16", 28, "U16", "", {Encoding::unsigned_integer, 2}},
    {DType::int16, "int16", 3, "I16", "ShortStorage", {Encoding::signed_integer, 2}},
    {DType::uint32, "uint32", 34, "U32", "", {Encoding::unsigned_integer, 4}},
    {DType::int32, "int32", 4, "I32", "IntStorage", {Encoding::signed_integer, 4}},
    {DType::uint64, "uint64", 35, "U64", "", {Encoding::unsigned_integer, 8}},
    {DType::int64, "int64", 5, "I64", "LongStorage", {Encoding::signed_integer, 8}},
    {DType::float8_e4m3fn, "float8_e4m3fn", 29, "F8_E4M3", "", {Encoding::finite, 1, 3, 7}},
    {DType::float8_e5m2, "float8_e5m2", 30, "F8_E5M2", "", {Encoding::ieee, 1, 2, 15}},
    {DType::float8_e4m3fnuz, "float8_e4m3fnuz", 31, "F8_E4M3FNUZ", "", {Encoding::unsigned_zero, 1, 3, 8}},
    {DType::float8_e5m2fnuz, "float8_e5m2fnuz", 32, "F8_E5M2FNUZ", "", {Encoding::unsigned_zero, 1, 2, 16}},
    {DType::float8_e8m0fnu, "float8_e8m0fnu", 33, "F8_E8M0", "", {Encoding::exponent_only, 1, 0, 127}},
    {DType::float16, "float16", 6, "F16", "HalfStorage", {Encoding::ieee, 2, 10, 15}},
    {DType::bfloat16, "bfloat16", 13, "BF16", "BFloat16Storage", {Encoding::ieee, 2, 7, 127}},
    {DType::float32, "float32", 7, "F32", "FloatStorage", {Encoding::ieee, 4, 23, 127}},
    {DType::float64, "float64", 8, "F64", "DoubleStorage", {Encoding::ieee, 8, 52, 1023}},
    {DType::float4_e2m1fn_x2, "float4_e2m1fn_x2", kNoSchemaCode, "F4", "", {Encoding::unsigned_integer, 1}},
    {DType::complex32, "complex32", 9, "", "", {Encoding::complex, 4}},
    {DType::complex64, "complex64", 10, "C64", "ComplexFloatStorage", {Encoding::complex, 8}},
    {DType::complex128, "complex128", 11, "", "ComplexDoubleStorage", {Encoding::complex, 16}},
});

constexpr std::span<const DTypeInfo> all_dtypes() { return kDTypes; }
constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }

inline std::string_view name_of(DType dtype) { return info(dtype).name; }
inline uint64_t size_of(DType dtype) { return info(dtype).format.bytes; }
inline uint64_t bytes_of(int64_t count, DType dtype) { return static_cast<uint64_t>(count) * size_of(dtype); }
inline bool is_complex(DType dtype) { return info(dtype).format.encoding == Encoding::complex; }
inline bool is_floating(DType dtype) { return info(dtype).format.encoding >= Encoding::ieee && !is_complex(dtype); }

/// The type of a complex number's two parts; any other type is its own component.
DType component_of(DType dtype);
inline int64_t components_in(DType dtype) { return is_complex(dtype) ? 2 : 1; }

/// Finds a dtype by one column of the table, as in `find_dtype(&DTypeInfo::name, "float32")`.
std::optional<DType> find_dtype(std::string_view DTypeInfo::* column, std::string_view value);
std::optional<DType> dtype_from_schema(int64_t code);

}  // namespace pt2kit
