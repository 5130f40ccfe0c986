#include "formats/io/patched_bytes.h"

#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

TEST_CASE("any range of patched bytes is that of the text with the same replacements") {
  Random random(22);
  for (int round = 0; round < 300; ++round) {
    const std::string original = random_bytes(random, random() % 60);
    std::string expected = original;
    std::vector<BytePatch> patches;
    for (int64_t end = std::ssize(original); (end -= pick(random, 0, 12)) > 0;) {
      const auto size = static_cast<uint64_t>(pick(random, 1, std::min<int64_t>(end, 5)));
      end -= static_cast<int64_t>(size);
      patches.push_back(
          {static_cast<uint64_t>(end), size, std::make_shared<std::string>(random_bytes(random, random() % 9))});
      expected.replace(patches.back().offset, size, *patches.back().text);
    }
    const Bytes patched = patched_bytes(memory_bytes("text", original), patches);
    REQUIRE(patched->size() == expected.size());
    for (int read = 0; read < 20; ++read) {
      const size_t first = random() % (expected.size() + 1);
      const size_t size = random() % (expected.size() - first + 1);
      CHECK(patched->read_string(first, size) == expected.substr(first, size));
    }
  }
}

}  // namespace
}  // namespace pt2kit::test
