#include "formats/tensor/tensor.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

TEST_CASE("any range of any layout reads and writes what the obvious loop does") {
  Random random(2);
  for (int round = 0; round < 200; ++round) {
    Shape shape(static_cast<size_t>(pick(random, 0, 4)));
    for (int64_t& size : shape) size = pick(random, 1, round % 20 == 0 && shape.size() <= 2 ? 700 : 6);
    const DType dtype = all_dtypes()[random() % all_dtypes().size()].dtype;
    Layout layout = random_layout(random, shape);
    if (round % 7 == 0 && !shape.empty()) layout.strides[0] = pick(random, 0, 2);
    std::string storage = random_bytes(random, bytes_of(layout.extent(), dtype));
    const auto bytes = memory_bytes("storage", storage);
    const int64_t first = pick(random, 0, layout.count() - 1);
    const Range range{first, pick(random, 1, layout.count() - first)};
    std::string values(bytes_of(range.count, dtype), '\0');
    Tensor::view(dtype, bytes, layout).read(range, as_writable(values).data());
    REQUIRE(bool(values == gather(storage, dtype, layout).substr(bytes_of(first, dtype), values.size())));

    if (layout.may_overlap_itself()) continue;
    values = random_bytes(random, values.size());
    write_elements(*bytes, layout, size_of(dtype), range, as_bytes(values).data());
    const std::vector<int64_t> offsets = offsets_of(layout);
    for (int64_t i = 0; i < range.count; ++i) {
      storage.replace(bytes_of(offsets[static_cast<size_t>(first + i)], dtype), size_of(dtype), values,
                      bytes_of(i, dtype), size_of(dtype));
    }
    REQUIRE(bool(bytes->read_all(UINT64_MAX) == storage));
  }
}

TEST_CASE("sizes that overflow are refused") {
  CHECK_FAILS(element_count({1LL << 40, 1LL << 40}), "overflows");
  CHECK_FAILS(element_count({0, 1LL << 40, 1LL << 40}), "overflows");
  CHECK_FAILS(element_count(Shape(65, 1)), "limit");
  CHECK_FAILS((Layout{{3}, {INT64_MAX}}.extent()), "overflows");
}

}  // namespace
}  // namespace pt2kit::test
