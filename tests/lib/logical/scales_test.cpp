#include "lib/logical/scales.h"

#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

struct Module {
  Module() {
    add("proj.weight", DType::int8, {6, 8});
    add("proj.bias", DType::float32, {6});
    add("other.step", DType::float32, {1});
  }
  void add(const std::string& name, DType dtype, const Shape& shape) {
    set.tensors.push_back({name, {dtype, shape, {}}});
  }

  TensorSet set;
};

TEST_CASE("a scale has a value for the whole, or for each channel, group or block") {
  for (const Shape& shape : {Shape{}, Shape{1}, Shape{6}, Shape{6, 1}, Shape{6, 2}, Shape{2, 3}, Shape{5, 7}})
    CHECK(could_scale(DType::float16, shape, {6, 8}));
  for (const Shape& shape : {Shape{0}, Shape{7}, Shape{6, 8}, Shape{9, 9}})
    CHECK_FALSE(could_scale(DType::float16, shape, {6, 8}));
  CHECK_FALSE(could_scale(DType::int64, {6}, {6, 8}));
}

TEST_CASE_FIXTURE(Module, "neither a bias nor another module's tensor is a scale") {
  CHECK(ScaleFinder(set).scale_of(set.tensors[0]).empty());
}

TEST_CASE_FIXTURE(Module, "a neighbour of any name is a scale, unless the target has a use for it") {
  add("proj.delta", DType::float32, {6, 1});
  CHECK(ScaleFinder(set).scale_of(set.tensors[0]) == "proj.delta");
  CHECK(ScaleFinder(set).dropped_scale_of(set.tensors[0]) == "proj.delta");
  CHECK(ScaleFinder(set, {&set.tensors[3]}).scale_of(set.tensors[0]).empty());
}

TEST_CASE_FIXTURE(Module, "a tensor with a scale's name is one even if it is taken, and then it is not dropped") {
  add("proj.weight_scale_inv", DType::float32, {6, 8});
  const ScaleFinder finder(set, {&set.tensors[3]});
  CHECK(finder.scale_of(set.tensors[0]) == "proj.weight_scale_inv");
  CHECK(finder.dropped_scale_of(set.tensors[0]).empty());
}

}  // namespace
}  // namespace pt2kit::test
