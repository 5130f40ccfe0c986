#include "formats/support/text.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

TEST_CASE("names are escaped, and other text is left as it is") {
  CHECK(printable("a\x1b\xff\xc2\x9b\xc3\xa9\xe6") == "a\\x1b\\xff\\u009b\xc3\xa9\\xe6");
}

}  // namespace
}  // namespace pt2kit::test
