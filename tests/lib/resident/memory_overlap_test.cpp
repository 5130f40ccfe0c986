#include "lib/resident/memory_overlap.h"

#include <set>

#include "tests/support/check.h"
#include "tests/support/files.h"

namespace pt2kit::test {
namespace {

TEST_CASE("views overlap exactly if an obvious loop finds a byte twice") {
  Random random(32);
  alignas(8) std::array<std::byte, 1024> memory{};
  int overlapping = 0;
  for (int round = 0; round < 2000; ++round) {
    std::vector<DeviceView> views;
    std::multiset<const std::byte*> bytes;
    for (int64_t left = pick(random, 1, 3); left > 0; --left) {
      const DType dtype = std::array{DType::uint8, DType::bfloat16, DType::complex64}[random() % 3];
      const Layout layout{{pick(random, 0, 3), pick(random, 1, 3)}, {pick(random, 0, 12), pick(random, 1, 5)}};
      const DeviceView& view =
          views.emplace_back(DeviceView{memory.data() + bytes_of(pick(random, 0, 30), dtype), dtype, layout});
      for (const int64_t offset : offsets_of(layout)) {
        for (size_t i = 0; i < size_of(dtype); ++i) bytes.insert(view.base + bytes_of(offset, dtype) + i);
      }
    }
    const bool expected = std::ranges::adjacent_find(bytes) != bytes.end();
    CHECK(find_overlap(views).has_value() == expected);
    overlapping += expected ? 1 : 0;
  }
  CHECK(overlapping > 300);
  CHECK(overlapping < 1700);
}

}  // namespace
}  // namespace pt2kit::test
