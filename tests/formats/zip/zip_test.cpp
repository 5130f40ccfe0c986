#include <fcntl.h>
#include <zip.h>

#include "formats/zip/zip_reader.h"
#include "formats/zip/zip_writer.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

using namespace std::string_literals;

TEST_CASE("a zip's local header, to the byte") {
  const std::string zip = build_zip({{"a/b", "123456789"}});
  CHECK(zip.substr(0, 37) ==
        "PK\3\4\x14\0\0\x08\0\0\0\0\x21\0\x26\x39\xf4\xcb\x09\0\0\0\x09\0\0\0\3\0\x1f\0a/bFB\x1b\0"s);
  CHECK(zip.substr(64, 9) == "123456789");
}

TEST_CASE("libzip and our reader both accept our ZIP64, past 4 GiB and past 65,535 entries") {
  const TemporaryFolder folder;
  const File file = File::open(folder / "big.zip", O_RDWR | O_CREAT, 0600);
  ZipLayout layout;
  layout.add("hole", uint64_t{5} << 30);  // Never written, so it takes no disk.
  for (int i = 0; i < 66'000; ++i) layout.add(std::to_string(i), 0);
  file.write(layout.add("last", 3).data_offset, as_bytes("abc"));
  layout.set_crc(66'001, 0x352441c2);
  for (const ZipLayout::Member& member : layout.members())
    file.write(member.header_offset, as_bytes(ZipLayout::local_header(member)));
  file.write(layout.directory_offset(), as_bytes(layout.directory()));

  const std::unique_ptr<zip_t, void (*)(zip_t*)> theirs(
      zip_open(file.name().c_str(), ZIP_RDONLY | ZIP_CHECKCONS, nullptr), zip_discard);
  REQUIRE(theirs != nullptr);
  CHECK(zip_get_num_entries(theirs.get(), 0) == 66'002);
  const ZipIndex ours = read_zip(open_bytes(file.name()));
  CHECK(ours.entries.front().bytes->size() == uint64_t{5} << 30);
  CHECK(ours.entries.back().read(3) == "abc");
}

TEST_CASE("an entry that claims to inflate without bound is refused before it is inflated") {
  std::string zip = build_zip({{"a/b", "12345"}});
  const size_t record = zip.find("PK\1\2");
  zip[record + 10] = 8;
  zip[record + 27] = 0x70;
  CHECK_FAILS(read_zip(memory_bytes("z", zip)), "limit");
}

}  // namespace
}  // namespace pt2kit::test
