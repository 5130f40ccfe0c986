#include "formats/packed/bit_stream.h"

#include "tests/support/check.h"
#include "tests/support/files.h"

namespace pt2kit::test {
namespace {

/// The Rice code of the format's specification, one bit at a time.
std::string rice_bit_by_bit(const std::vector<uint64_t>& values, unsigned k) {
  std::vector<bool> bits;
  for (const uint64_t value : values) {
    bits.insert(bits.end(), value >> k, false);
    bits.push_back(true);
    for (unsigned bit = 0; bit < k; ++bit) bits.push_back((value >> bit & 1) != 0);
  }
  std::string bytes(divide_up<size_t>(bits.size(), 8), '\0');
  for (size_t i = 0; i < bits.size(); ++i) bytes[i / 8] = static_cast<char>(bytes[i / 8] | (bits[i] ? 1 : 0) << i % 8);
  return bytes;
}

TEST_CASE("Rice codes of any length are written and read as the specification says") {
  Random random(11);
  for (int round = 0; round < 2000; ++round) {
    const auto k = static_cast<unsigned>(pick(random, 0, 20));
    const int64_t most_zeros = round % 4 == 0 ? 100 : 8;
    std::vector<uint64_t> values(static_cast<size_t>(pick(random, 1, 20)));
    for (uint64_t& value : values) value = static_cast<uint64_t>(pick(random, 0, most_zeros << k));
    const std::string expected = rice_bit_by_bit(values, k);

    std::string written;
    BitWriter writer(written, 8 * expected.size());
    for (const uint64_t value : values) writer.put_rice(static_cast<uint32_t>(value), k);
    writer.finish();
    CHECK(written == expected);

    std::vector<uint64_t> found;
    const auto keep = [&](uint64_t value) { found.push_back(value); };
    BitReader reader(expected);
    reader.get_rice_codes(values.size(), k, keep);
    CHECK(found == values);
    CHECK(reader.bytes_used() == expected.size());
    const std::string_view cut_off(expected.data(), expected.size() - 1);
    CHECK_FAILS_AS(BitReader(cut_off).get_rice_codes(values.size(), k, keep), damaged, "cut off");
  }
}

}  // namespace
}  // namespace pt2kit::test
