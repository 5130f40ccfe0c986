#include "lib/edit/value_reader.h"
#include <cmath>
#include "tests/support/check.h"
#include "tests/support/targets.h"

namespace pt2kit::test {
namespace {

ValueReader quantizer_of(const Floats& values, int bits) {
  const Layout layout = Layout::row_major({std::ssize(values) / 4, 4});
  return {Tensor::view(DType::float32, memory_bytes("rows", packed(values)), layout), DType::uint8, bits};
}

/// Reads in two ranges that meet at `middle`.
std::string read_in_two(const ValueReader& reader, int64_t middle, EditTally& tally) {
  std::string bytes(static_cast<size_t>(element_count(reader.shape())), '?');
  reader.read({0, middle}, as_writable(bytes).data(), tally);
  reader.read({middle, std::ssize(bytes) - middle}, as_writable(bytes).data() + middle, tally);
  return bytes;
}

TEST_CASE("a quantized row is its codes, its scale and its bias, wherever a range ends") {
  const std::string eight = packed<uint8_t>({0, 1, 100, 255}) + packed<float>({2, -10}) +
                            packed<uint8_t>({255, 0, 3, 4}) + packed<float>({1, 0});
  const std::string four = packed<uint8_t>({0x10, 0xf7}) + packed<uint16_t>({0x4000, 0x3c00});
  EditTally tally;
  for (int64_t middle = 1; middle < 24; ++middle)
    CHECK(read_in_two(quantizer_of({-10, -8, 190, 500, 255, 0, 3.25, 3.75}, 8), middle, tally) == eight);
  CHECK(tally.cast.max_error == 0.25);
  CHECK(read_in_two(quantizer_of({1, 3, 15, 31}, 4), 1, tally) == four);
  CHECK(tally.unquantizable == 0);
}

TEST_CASE("a row that is not finite is counted once") {
  EditTally tally;
  read_in_two(quantizer_of({0, 1, 2, 3, 0, INFINITY, 0, 0}, 8), 15, tally);
  CHECK(tally.unquantizable == 1);
}

}  // namespace
}  // namespace pt2kit::test
