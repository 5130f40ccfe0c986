#include "lib/logical/weight_spans.h"

#include "tests/support/check.h"
#include "tests/support/targets.h"

namespace pt2kit::test {
namespace {

TEST_CASE("a weight overlaps others exactly when a loop over their ranges says so") {
  Random random(5);
  for (int round = 0; round < 300; ++round) {
    Target target;
    std::vector<WeightId> others;
    for (size_t i = 0; i < 6; ++i) {
      Weight& weight = add_placeholder(target, std::to_string(i), pick(random, 0, 6));
      weight.meta.layout.offset = pick(random, 0, 12);
      weight.views.push_back({random() % 2, DType::float32, weight.meta.layout});
      if (i > 0) others.push_back({0, i});
    }
    const StorageView& own = target.at({0, 0}).views[0];
    const auto overlaps = [&](WeightId id) {
      const StorageView& view = target.at(id).views[0];
      const std::vector<int64_t> places = offsets_of(view.layout);
      return view.storage == own.storage && std::ranges::find_first_of(places, offsets_of(own.layout)) != places.end();
    };
    const std::optional<WeightId> found = WeightSpans(target, others).overlapping({0, 0});
    CHECK(found.has_value() == std::ranges::any_of(others, overlaps));
    if (found) CHECK(overlaps(*found));
  }
}

}  // namespace
}  // namespace pt2kit::test
