#include "formats/journal/patch.h"

#include <fcntl.h>
#include "tests/support/check.h"
#include "tests/support/files.h"

namespace pt2kit::test {
namespace {

TEST_CASE("patches take a file each way, and their size follows the change") {
  Random random(41);
  const TemporaryFolder folder;
  for (int round = 0; round < 60; ++round) {
    const size_t width = size_t{1} << round % 4;
    const std::string before = random_bytes(random, width * static_cast<size_t>(pick(random, 1, 70'000)));
    std::string after = before;
    const auto flips = static_cast<size_t>(pick(random, 0, 1 << round % 16));
    for (size_t i = 0; i < flips; ++i) flip_bit(random, after[random() % after.size()]);
    const std::vector<SpanChange> changes = changes_between(as_bytes(before), as_bytes(after), width);
    write_file(folder / "file", before);
    const File file = File::open(folder / "file", O_RDWR);
    size_t size = 0;
    for (const SpanChange& change : changes) {
      CHECK(span_of(change.undo) == change.size);
      size += change.undo.size();
      write_patch(file, change.offset, change.redo);
    }
    CHECK(size <= flips * (width + 3));
    CHECK(bool(read_file(folder / "file") == after));
    for (const SpanChange& change : changes) write_patch(file, change.offset, change.undo);
    CHECK(bool(read_file(folder / "file") == before));
  }
}

TEST_CASE("a listed patch has the documented bytes") {
  const auto changes = changes_between(as_bytes("aabbccddeeffgghh"), as_bytes("aaBBccddeeffGghh"), 2);
  REQUIRE(changes.size() == 1);
  CHECK(changes[0].offset == 2);
  CHECK(changes[0].redo == std::string("\2\0\0BB\5\0Gg", 9));
  for (const char* malformed : {"", "\3abcde", "\2abc"}) CHECK_FAILS(span_of(malformed), "malformed");
}

}  // namespace
}  // namespace pt2kit::test
