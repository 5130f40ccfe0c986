#include "lib/match/tensor_map.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

/// Each tensor is a 2 by 2 matrix of four letters. The result is "NAME SHAPE LETTERS" for each tensor.
std::vector<std::string> map_letters(const std::map<std::string, std::string>& tensors, const std::string& rules) {
  TensorSet set;
  for (const auto& [name, letters] : tensors)
    set.tensors.push_back({name, Tensor::view(DType::uint8, memory_bytes(name, letters), Layout::row_major({2, 2}))});
  const TemporaryFolder folder;
  write_file(folder / "map", R"({"rules": [)" + rules + "]}");
  InputFiles files;
  std::vector<std::string> lines;
  for (const NamedTensor& item : mapped(set, folder / "map", files).tensors) {
    std::string letters(item.tensor.byte_count(), '?');
    item.tensor.read({0, item.tensor.count()}, as_writable(letters).data());
    lines.push_back(fmt::format("{} {} {}", item.name, shape_text(item.tensor.shape), letters));
  }
  return lines;
}

TEST_CASE("a map stacks, concatenates and transposes, one rule after another") {
  using Lines = std::vector<std::string>;
  CHECK(map_letters({{"e.0", "abcd"}, {"e.1", "efgh"}}, R"({"stack": "e.{n}", "to": "all"})") ==
        Lines{"all [2, 2, 2] abcdefgh"});
  CHECK(map_letters({{"e.0", "abcd"}, {"e.1", "efgh"}}, R"({"stack": "e.{n}", "to": "all", "dim": -1})") ==
        Lines{"all [2, 2, 2] aebfcgdh"});
  CHECK(map_letters({{"7.k", "efgh"}, {"7.q", "abcd"}}, R"({"concat": ["{n}.q", "{n}.k"], "to": "{n}.qk", "dim": 1},
    {"transpose": "{n}.qk"}, {"rename": "7.", "to": "last."})") == Lines{"last.qk [4, 2] acbdegfh"});
}

TEST_CASE("a map refuses a tensor that would lack a part") {
  CHECK_FAILS(map_letters({{"e.0", "abcd"}, {"e.2", "efgh"}}, R"({"stack": "e.{n}", "to": "all"})"),
              "part 1 is missing");
  CHECK_FAILS(map_letters({{"q", "abcd"}}, R"({"concat": ["q", "k"], "to": "qk"})"), "only 1 of its 2 parts");
}

}  // namespace
}  // namespace pt2kit::test
