#include <fcntl.h>

#include "formats/io/output_file.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

TEST_CASE("an input that shrinks or changes while it is read is an error") {
  const TemporaryFolder folder;
  write_file(folder / "f", "0123456789");
  const Bytes held = open_bytes(folder / "f");
  const Bytes reopened = bytes_on_demand(folder / "f", File::open(folder / "f", O_RDONLY).status());
  File::open(folder / "f", O_RDWR).resize(4);
  CHECK_FAILS(held->read_all(10), "shrank");
  CHECK_FAILS(reopened->read_string(0, 2), "changed");
}

TEST_CASE("an output that is not published leaves nothing") {
  const TemporaryFolder folder;
  OutputFile(folder / "out").write(0, as_bytes("partial"));
  CHECK(std::filesystem::is_empty(folder / ""));
}

}  // namespace
}  // namespace pt2kit::test
