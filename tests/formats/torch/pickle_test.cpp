#include "formats/torch/pickled_tensor.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

using namespace std::string_literals;

Pickle pickle_of(const std::string& bytes) {
  std::string_view rest = bytes;
  return read_pickle(rest);
}

TEST_CASE("a pickle is data: calls are recorded, and shared objects and cycles survive a rewrite") {
  // A list of: itself, os.system("x"), the same "x" again, and -2**40.
  const Pickle first = pickle_of("\x80\2]q\0(h\0cos\nsystem\nX\1\0\0\0xq\1\x85Rh\1\x8a\6\0\0\0\0\0\xff\x65."s);
  const Pickle second = pickle_of(write_pickle(first));
  const auto& items = second.root->as_sequence(4);
  CHECK(items[0] == second.root);
  CHECK(items[1]->calls("os", "system"));
  CHECK(items[1]->items[1]->items[0] == items[2]);
  CHECK(items[3]->as_integer() == -(1LL << 40));
  CHECK(second.imports() == std::vector<std::string>{"os.system"});
}

TEST_CASE("a pickle that is malformed, too deep or too vast is refused") {
  CHECK_FAILS(pickle_of("\x80\2R."), "more values");
  CHECK_FAILS(pickle_of("\x80\2X\xff\xff\xff\x7f"), "cut off");
  CHECK_FAILS(write_pickle(pickle_of("\x80\2N" + std::string(100'000, '\x85') + ".")), "limit");
  std::string doubling = "\x80\2N";
  for (int i = 0; i < 60; ++i) doubling += "2\x86";
  CHECK_FAILS(walk_pickle(pickle_of(doubling + "."),
                          [](const PickleValue& /*value*/, const std::string& /*path*/) { return true; }),
              "limit");
}

}  // namespace
}  // namespace pt2kit::test
