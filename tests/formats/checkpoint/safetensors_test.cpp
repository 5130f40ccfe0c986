#include "formats/checkpoint/safetensors.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

using namespace std::string_literals;

Bytes safetensors_of(const std::string& header, size_t data_bytes) {
  std::string file;
  append<uint64_t>(file, header.size());
  return memory_bytes("f", file + header + std::string(data_bytes, '\1'));
}

TEST_CASE("safetensors headers, to the byte") {
  CHECK(safetensors_header({{"w", DType::bfloat16, {2}}}, {}) ==
        "\x50\0\0\0\0\0\0\0"s + R"({"__metadata__":{},"w":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]}}       )");
  const std::string one = R"({"a":{"dtype":"F32","shape":[1],"data_offsets":[0,4]})";
  CHECK(read_safetensors(safetensors_of(one + "}", 4)).tensors.at(0).tensor.dtype == DType::float32);
  CHECK_FAILS(read_safetensors(safetensors_of(one + "}", 3)), "cut off");
  CHECK_FAILS(read_safetensors(safetensors_of(one + "}", 5)), "follow the last tensor");
  CHECK_FAILS(read_safetensors(safetensors_of(one + R"(,"b":{"dtype":"U8","shape":[2],"data_offsets":[2,4]}})", 4)),
              "overlaps");
  CHECK_FAILS(read_safetensors(safetensors_of(R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}})", 4)),
              "needs 8 bytes");
  CHECK_FAILS(read_safetensors(memory_bytes("f", "\0\0\0\0\1\0\0\0{}"s)), "limit");
}

}  // namespace
}  // namespace pt2kit::test
