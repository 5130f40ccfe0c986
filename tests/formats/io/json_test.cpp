#include "formats/io/json.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

TEST_CASE("JSON keeps its order and Python's bare words, and refuses what is ambiguous or too deep") {
  CHECK(dump_json(parse_json("\xef\xbb\xbf{\"z\": [-Infinity, NaN],\r\n \"a\": \"NaN \\\" Infinity\"}", "f")) ==
        R"({"z":[-Infinity,NaN],"a":"NaN \" Infinity"})");
  CHECK_FAILS(parse_json(R"({"a": 1, "b": 2, "a": 3})", "f"), "'a' appears twice");
  CHECK_FAILS(parse_json(std::string(100'000, '['), "f"), "limit");
  CHECK_FAILS(parse_json("{", "the file"), "the file: not valid JSON");
}

}  // namespace
}  // namespace pt2kit::test
