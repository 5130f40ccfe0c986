#include "formats/io/crc.h"
#include "formats/io/crc_audit.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

TEST_CASE("CRCs of parts and of changes equal the CRC of the whole") {
  Random random(3);
  for (int round = 0; round < 300; ++round) {
    const std::string before = random_bytes(random, static_cast<size_t>(pick(random, 1, 5000)));
    const auto at = static_cast<size_t>(pick(random, 0, std::ssize(before) - 1));
    const std::string patch =
        random_bytes(random, static_cast<size_t>(pick(random, 0, std::ssize(before) - static_cast<int64_t>(at))));
    const std::string after = std::string(before).replace(at, patch.size(), patch);
    uint32_t expected = ~0U;
    for (const char byte : after) {
      expected ^= static_cast<uint8_t>(byte);
      for (int bit = 0; bit < 8; ++bit) expected = expected >> 1 ^ ((expected & 1) != 0 ? 0xedb88320 : 0);
    }
    CHECK(crc_concat(crc_of(as_bytes(after).first(at)), crc_of(as_bytes(after).subspan(at)), after.size() - at) ==
          ~expected);
    CHECK(crc_after_change(crc_of(as_bytes(before)), as_bytes(before).subspan(at, patch.size()), as_bytes(patch),
                           before.size() - at - patch.size()) == ~expected);
  }
}

TEST_CASE("an audit finds damage in the part of an entry that nobody read") {
  Random random(4);
  std::string content = random_bytes(random, 300'000);
  const uint32_t crc = crc_of(as_bytes(content));
  for (const bool damaged : {false, true}) {
    content.back() = static_cast<char>(content.back() ^ (damaged ? 1 : 0));
    CrcAudit audit;
    const Bytes watched = audit.watch(memory_bytes("entry", content), crc);
    for (const uint64_t offset : {100'000U, 90'000U, 150'000U}) watched->read_string(offset, 50'000);
    Job job;
    CHECK_FAILS(audit.finish(job), damaged ? "entry: damaged" : "no error");
  }
}

}  // namespace
}  // namespace pt2kit::test
