#include "formats/tensor/box.h"

#include "tests/support/check.h"
#include "tests/support/files.h"

namespace pt2kit::test {
namespace {

TEST_CASE("a box has the positions that an obvious loop finds, in any range") {
  Random random(31);
  for (int round = 0; round < 500; ++round) {
    Shape whole(static_cast<size_t>(pick(random, 0, 4)));
    for (int64_t& size : whole) size = pick(random, 1, 5);
    const auto [origin, shape] = random_box(random, whole);
    const std::vector<int64_t> positions = positions_in_box(whole, origin, shape);
    const int64_t first = pick(random, 0, element_count(whole));
    const Range range{first, pick(random, 0, element_count(whole) - first)};
    INFO(shape_text(shape), " at ", shape_text(origin), " of ", shape_text(whole));

    const Box box(whole, origin, shape);
    const auto begin = std::ranges::lower_bound(positions, range.first);
    const auto end = std::ranges::lower_bound(positions, range.end());
    CHECK(box.indices_in(range) == Range{begin - positions.begin(), end - begin});
    std::vector<int64_t> found;
    for (const Range run : box.runs_in(range)) {
      for (int64_t at = run.first; at < run.end(); ++at) found.push_back(at);
    }
    CHECK(found == std::vector(begin, end));
    if (!positions.empty()) CHECK(box.is_contiguous() == (positions.back() + 1 - positions[0] == box.count()));
  }
}

}  // namespace
}  // namespace pt2kit::test
