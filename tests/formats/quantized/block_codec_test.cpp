#include "formats/quantized/block_codec.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

#include "formats/support/job.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

/// torchao's int8, one value at a time.
std::vector<int8_t> obvious_codes(const std::vector<float>& values, const Shape& shape, const Shape& block) {
  const auto block_of = [&](size_t place) {
    const auto at = static_cast<int64_t>(place);
    return std::pair(at / shape[1] / block[0], at % shape[1] / block[1]);
  };
  std::map<std::pair<int64_t, int64_t>, float> peaks;
  for (size_t i = 0; i < values.size(); ++i) peaks[block_of(i)] = std::max(peaks[block_of(i)], std::abs(values[i]));
  std::vector<int8_t> codes(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const float stage = std::nearbyint(values[i] * (1 / (peaks[block_of(i)] / 127.5F)));
    codes[i] = static_cast<int8_t>(std::clamp(stage, -128.0F, 127.0F));
  }
  return codes;
}

TEST_CASE("threads that read any ranges of ragged blocks get the codes of an obvious loop") {
  std::mt19937 random(5);
  const auto up_to = [&](int64_t most) { return std::uniform_int_distribution<int64_t>(1, most)(random); };
  for (int round = 0; round < 12; ++round) {
    const Shape shape{up_to(400), up_to(500)};
    const Shape block{round % 3 == 0 ? shape[0] : up_to(150), up_to(shape[1])};
    std::vector<float> values(static_cast<size_t>(element_count(shape)));
    std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
    const Bytes bytes = memory_bytes(
        "floats", std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)));
    const BlockCodec codec(BlockScheme::of(block, DType::int8, DType::float32, Recipe::torchao));
    const Codes parts = codec.encode({Tensor::view(DType::float32, bytes, Layout::row_major(shape))});
    std::vector<int8_t> codes(values.size());
    const std::vector<Range> ranges = cut({0, parts.codes.count()}, 1000 + up_to(20'000));
    Job({.threads = 4}).for_each(ranges.size(), [&](size_t i) {
      parts.codes.read(ranges[i], reinterpret_cast<std::byte*>(codes.data() + ranges[i].first));
    });
    CHECK(codes == obvious_codes(values, shape, block));
  }
}

}  // namespace
}  // namespace pt2kit::test
