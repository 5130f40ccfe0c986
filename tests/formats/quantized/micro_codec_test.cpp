#include "formats/quantized/micro_codec.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "formats/support/job.h"
#include "tests/support/vector_targets.h"

namespace pt2kit::test {
namespace {

/// The nearest float of four bits, by trying each. A tie goes to the even code.
float nearest_e2m1(float value) {
  constexpr std::array kSizes{0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  size_t best = 0;
  for (size_t code = 1; code < kSizes.size(); ++code) {
    const float gain = std::abs(std::abs(value) - kSizes[best]) - std::abs(std::abs(value) - kSizes[code]);
    if (gain > 0 || (gain == 0 && code % 2 == 0)) best = code;
  }
  return std::copysign(kSizes[best], value);
}

std::vector<float> obvious_mxfp4(std::vector<float> values) {
  for (size_t first = 0; first < values.size(); first += 32) {
    const std::span group = std::span(values).subspan(first, 32);
    int exponent = 0;
    const float half =
        std::frexp(std::abs(std::ranges::max(group, {}, [](float v) { return std::abs(v); })), &exponent);
    const float scale = std::ldexp(1.0F, exponent - (half < 0.875F ? 3 : 2));
    for (float& value : group) value = nearest_e2m1(value / scale) * scale;
  }
  return values;
}

TEST_CASE("threads that read any ranges of MXFP4 get the values of an obvious loop, on every instruction set") {
  std::mt19937 random(6);
  const auto up_to = [&](int64_t most) { return std::uniform_int_distribution<int64_t>(1, most)(random); };
  on_each_vector_target([&] {
    const Shape shape{100 + up_to(300), 32 * up_to(9)};
    std::vector<float> values(static_cast<size_t>(element_count(shape)));
    // Few distinct values make many ties.
    std::ranges::generate(values, [&] { return static_cast<float>(up_to(121) - 61) / 64; });
    const Bytes bytes = memory_bytes(
        "floats", std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)));
    const MicroCodec codec({.format = MicroScheme::Format::mxfp4, .working = DType::float32, .scales = DType::uint8});
    const Tensor decoded = codec.decode(codec.encode({Tensor::view(DType::float32, bytes, Layout::row_major(shape))}));
    std::vector<float> found(values.size());
    const std::vector<Range> ranges = cut({0, decoded.count()}, 100 + up_to(50'000));
    Job({.threads = 4}).for_each(ranges.size(), [&](size_t i) {
      decoded.read(ranges[i], reinterpret_cast<std::byte*>(found.data() + ranges[i].first));
    });
    CHECK(found == obvious_mxfp4(values));
  });
}

}  // namespace
}  // namespace pt2kit::test
