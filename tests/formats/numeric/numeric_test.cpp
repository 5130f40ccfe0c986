#include <cmath>

#include "formats/io/crc.h"
#include "formats/io/json.h"
#include "formats/numeric/cast.h"
#include "formats/numeric/summary.h"
#include "formats/numeric/vector_kernels.h"
#include "tests/support/vector_targets.h"

namespace pt2kit::test {
namespace {

/// As `every_value` in scripts/fixtures/current.py.
std::string every_value(DType dtype) {
  std::string bytes;
  for (uint32_t high = 0; high < (size_of(dtype) == 1 ? 256 : 65536); ++high) {
    if (dtype != DType::float32) bytes.append(reinterpret_cast<const char*>(&high), size_of(dtype));
    for (const uint32_t low : {0U, 0xfffU, 0x1000U, 0x8000U, 0x8001U}) {
      if (dtype == DType::float32) append(bytes, high << 16 | low);
    }
  }
  return bytes;
}

void check_against_digest(const Json& digest) {
  INFO(dump_json(digest));
  const DType from = dtype_named(to_text(digest.at("from")));
  const DType to = dtype_named(to_text(digest.at("to")));
  const std::string in = every_value(from);
  const size_t count = in.size() / size_of(from);
  std::string expected(count * size_of(to), '\0');
  std::string masked = expected;
  CastTally total;
  size_t misplaced = 0;
  for (size_t i = 0; i < count; ++i) {
    CastTally one;
    const uint64_t bits =
        cast_element(load_element(as_bytes(in).data(), i, size_of(from)), info(from).format, info(to).format, one);
    const double value = to_double(bits, info(to).format);
    misplaced += (one.nan == 1) != std::isnan(value) ||
                         (one.overflow == 1 && std::abs(value) != digest.at("largest").get<double>())
                     ? 1
                     : 0;
    store_element(as_writable(expected).data(), i, size_of(to), bits);
    if (one.nan + one.overflow == 0) store_element(as_writable(masked).data(), i, size_of(to), bits);
    total.merge(one);
  }
  CHECK(misplaced == 0);
  CHECK(crc_of(as_bytes(masked)) == digest.at("crc").get<uint32_t>());
  CHECK(total.nan == digest.at("nan").get<uint64_t>());
  CHECK(total.overflow == digest.at("overflow").get<uint64_t>());
  on_each_vector_target([&] {
    std::string out(expected.size(), '\0');
    CastTally tally;
    cast(from, as_bytes(in).data(), to, as_writable(out).data(), count, tally);
    CHECK(bool(out == expected));
    CHECK(std::tie(tally.nan, tally.overflow, tally.flushed, tally.max_error) ==
          std::tie(total.nan, total.overflow, total.flushed, total.max_error));
    CHECK(count_non_finite(from, as_bytes(in).data(), count).nan == total.nan);
  });
}

TEST_CASE("every value of every small float casts as PyTorch casts it, on every vector target") {
  const Json digests = read_json(*open_bytes(fixture("casts.json")));
  REQUIRE(digests.size() == 64);
  for (const Json& digest : digests) check_against_digest(digest);
}

TEST_CASE("every 8- and 16-bit integer casts to any type exactly, or is counted") {
  for (const DType from : {DType::int8, DType::uint8, DType::int16, DType::uint16}) {
    const std::string in = every_value(from);
    // Counted by hand. float16 holds all to 2048 and then 1024 in each power of two; bfloat16 all to 256, then 128.
    const bool wide = size_of(from) == 2;
    const bool is_signed = from == DType::int8 || from == DType::int16;
    const std::map<DType, uint64_t> representable = {{DType::boolean, 2},
                                                     {DType::int8, is_signed ? 256 : 128},
                                                     {DType::uint8, from == DType::int8 ? 128 : 256},
                                                     {DType::float16, !wide       ? 256
                                                                      : is_signed ? 2 * (2048 + 4 * 1024)
                                                                                  : 2048 + 5 * 1024},
                                                     {DType::bfloat16, !wide       ? 256
                                                                       : is_signed ? 2 * (256 + 7 * 128)
                                                                                   : 256 + 8 * 128},
                                                     {DType::uint64, in.size() / size_of(from) / (is_signed ? 2 : 1)},
                                                     {DType::float32, in.size() / size_of(from)}};
    for (const auto& [to, exact] : representable) {
      const size_t count = in.size() / size_of(from);
      std::string out(count * size_of(to), '\0');
      CastTally tally;
      cast(from, as_bytes(in).data(), to, as_writable(out).data(), count, tally);
      CHECK(count - tally.inexact == exact);
    }
  }
}

TEST_CASE("differences are found as the obvious loop finds them, on every vector target") {
  on_each_vector_target([] {
    Random random(21);
    for (int round = 0; round < 200; ++round) {
      const size_t width = size_t{1} << round % 4;
      const auto count = static_cast<size_t>(pick(random, 0, 400));
      const auto rarity = static_cast<uint64_t>(pick(random, 0, 1) * pick(random, 0, 60) + 1);
      const std::string before = random_bytes(random, count * width);
      std::string after = before;
      std::vector<uint32_t> expected;
      for (uint32_t i = 0; i < count; ++i) {
        if (random() % rarity != 0) continue;
        flip_bit(random, after[i * width + random() % width]);
        expected.push_back(i);
      }
      std::vector<uint32_t> found(count + kDifferencesSlack);
      found.resize(vector_kernels().find_differences(width, as_bytes(before).data(), as_bytes(after).data(), count,
                                                     found.data()));
      CHECK(found == expected);
    }
  });
}

TEST_CASE("one NaN among many numbers is counted wherever it lies, on every vector target") {
  on_each_vector_target([] {
    Random random(22);
    for (const DTypeInfo& row : all_dtypes()) {
      if (!is_floating(row.dtype)) continue;
      std::string nan(size_of(row.dtype), '\xff');
      if (row.format.encoding == Encoding::unsigned_zero) nan = "\x80";
      const std::string numbers = random_values(random, row.dtype, 2500);
      CHECK(count_non_finite(row.dtype, as_bytes(numbers).data(), 2500).nan == 0);
      for (int64_t at = 0; at < 2500; at += 49) {
        const std::string values = std::string(numbers).replace(bytes_of(at, row.dtype), nan.size(), nan);
        CHECK(count_non_finite(row.dtype, as_bytes(values).data(), 2500).nan == 1);
      }
    }
  });
}

TEST_CASE("statistics of long runs of one value agree with a plain loop") {
  Random random(23);
  for (const DType dtype : {DType::uint8, DType::uint16}) {
    std::string values;
    double sum = 0;
    uint64_t zeros = 0;
    while (values.size() < 40'000) {
      const auto value = static_cast<uint16_t>(pick(random, 0, 3) * (dtype == DType::uint8 ? 85 : 257));
      for (int64_t left = pick(random, 1, 600); left > 0; --left) {
        values.append(reinterpret_cast<const char*>(&value), size_of(dtype));
        sum += value;
        zeros += value == 0 ? 1 : 0;
      }
    }
    const size_t count = values.size() / size_of(dtype);
    Summarizer summarizer(dtype, count);
    summarizer.add(as_bytes(values).data(), count);
    const Moments moments = summarizer.finish().moments;
    CHECK(moments.finite == count);
    CHECK(moments.zeros == zeros);
    CHECK(moments.mean == doctest::Approx(sum / static_cast<double>(count)).epsilon(1e-12));
  }
}

TEST_CASE("float64 is rounded by way of float32") {
  CastTally tally;
  CHECK(round_to_format(1 + 0x1p-11 + 0x1p-30, info(DType::float16).format, tally) == 0x3c00);
  CHECK(round_to_format(1e300, info(DType::float32).format, tally) == 0x7f7fffff);
  CHECK(tally.overflow == 1);
}

TEST_CASE("float32 statistics agree with a plain loop on every vector target") {
  Random random(1);
  std::vector<float> values(10'007);
  for (float& value : values) value = std::normal_distribution<float>(1000, 1)(random);
  values[5000] = 0;
  values.back() = -3;
  long double sum = 0;
  long double squares = 0;
  for (const float value : values) sum += value;
  for (const float value : values) squares += std::pow(value - sum / values.size(), 2);
  on_each_vector_target([&] {
    Summarizer summarizer(DType::float32, values.size());
    summarizer.add(std::as_bytes(std::span(values)).data(), values.size());
    const Summary summary = summarizer.finish();
    CHECK(summary.moments.mean == doctest::Approx(static_cast<double>(sum / values.size())).epsilon(1e-13));
    CHECK(summary.moments.squared_deviations == doctest::Approx(static_cast<double>(squares)).epsilon(1e-11));
    CHECK(float_of_key(summary.moments.min_key) == -3);
    CHECK(summary.moments.zeros == 1);
    CHECK(summary.magnitudes[127 + 9] == values.size() - 2);
  });
}

}  // namespace
}  // namespace pt2kit::test
