#include "formats/tensor/input_port.h"
#include "tests/support/check.h"
#include "tests/support/files.h"

namespace pt2kit::test {
namespace {

InputPort port_of(const std::vector<std::string>& sizes, const std::vector<std::string>& strides = {}) {
  InputPort port{.name = "x", .dtype = "float32", .strides = strides};
  for (const std::string& size : sizes) port.sizes.push_back({size});
  return port;
}

Shape strides_given(const InputPort& port, const Shape& shape) {
  return fit_inputs(std::vector{port}, std::vector<GivenInput>{{DType::float32, shape}}).at(0);
}

TEST_CASE("sizes that are derived from a symbol must agree with it, wherever it first stands") {
  for (const auto& [text, size] :
       std::vector<std::pair<std::string, int64_t>>{{"s0", 5}, {"2*s0 + 1", 11}, {"s0 - 2", 3}, {"(-1) + s0*s0", 24}}) {
    CHECK(strides_given(port_of({text, "s0"}), {size, 5}) == Shape{5, 1});
    check_mentions(error_of([&] { strides_given(port_of({text, "s0"}), {size + 1, 5}); }), "other sizes make");
  }
  check_mentions(error_of([] { strides_given(port_of({"(s0//2)", "(s0//2)"}), {3, 4}); }), "other sizes make");
}

TEST_CASE("an input gets the strides that were compiled in, or is refused") {
  CHECK(strides_given(port_of({"2", "3", "s0"}, {"3*s0", "1", "3"}), {2, 3, 4}) == Shape{12, 1, 3});
  CHECK(strides_given(port_of({"2", "3", "s0"}, {"", "", "1"}), {2, 3, 4}) == Shape{12, 4, 1});
  for (const std::vector<std::string>& strides : {std::vector<std::string>{"0", "1"}, {"1", "1"}, {"1", "f(s0)"}})
    check_mentions(error_of([&] { strides_given(port_of({"2", "3"}, strides), {2, 3}); }), "contiguous sample");
}

}  // namespace

}  // namespace pt2kit::test
