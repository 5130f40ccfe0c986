// What leaves a GPU: views that are cast there, and the differences between two versions of a tile.

#include <xxhash.h>

#include "formats/numeric/cast.h"
#include "formats/packed/packed_delta.h"
#include "gpu/memory_bytes.h"
#include "tests/support/devices.h"

namespace pt2kit::test {
namespace {

using Space = std::shared_ptr<MemorySpace>;

Allocation copy_to(MemorySpace& space, const std::string& bytes) {
  Allocation memory = space.allocate(bytes.size());
  space.stream()->upload(memory.get(), as_bytes(bytes));
  space.finish();
  return memory;
}

void check_read(MemorySpace& space, Random& random, DType from, DType to) {
  INFO(name_of(from), " to ", name_of(to));
  const Layout layout = random_layout(random, {pick(random, 1, 40), pick(random, 1, 9), pick(random, 1, 30)});
  const std::string storage = random_bytes(random, bytes_of(layout.extent(), from));
  const int64_t first = pick(random, 0, layout.count() - 1);
  const Range range{first, pick(random, 1, layout.count() - first)};
  std::string expected(bytes_of(range.count, to), '\0');
  std::string found = expected;
  CastTally wanted;
  cast(from, as_bytes(gather(storage, from, layout)).data() + bytes_of(first, from), to, as_writable(expected).data(),
       static_cast<size_t>(range.count), wanted);
  const Bytes bytes = bytes_in_memory("in", space.reader(), copy_to(space, storage), storage.size());
  CastTally tally;
  read_as(Tensor::view(from, bytes, layout), range, to, as_writable(found).data(), tally);
  CHECK(bool(found == expected));
  CHECK(std::tie(tally.nan, tally.overflow, tally.inexact, tally.flushed, tally.max_error) ==
        std::tie(wanted.nan, wanted.overflow, wanted.inexact, wanted.flushed, wanted.max_error));
}

/// Changes one word in `spacing`, on average, in its lowest bit or in all of them.
template <typename Word>
void check_comparison(MemorySpace& space, Random& random, DType dtype, int64_t count, int64_t spacing) {
  INFO(name_of(dtype), ", ", count, " words, one in ", spacing);
  const std::string before = random_bytes(random, bytes_of(count, dtype));
  std::string after = before;
  auto* const words = reinterpret_cast<Word*>(after.data());
  for (int64_t i = 0; i < count; ++i) {
    if (pick(random, 1, spacing) == 1) words[i] ^= static_cast<Word>(pick(random, 0, spacing) < 2 ? random() : 1);
  }
  const std::array sides = {copy_to(space, before), copy_to(space, after), space.allocate(after.size() + 4)};
  const auto chunks = space.stream()->compare(dtype, sides[0].get(), sides[1].get(), count, sides[2].get());
  const std::vector<Range> ranges = cut({0, count}, kChunkElements);
  REQUIRE(chunks.size() == ranges.size());
  for (size_t i = 0; i < chunks.size(); ++i) {
    const auto* const old = reinterpret_cast<const Word*>(before.data()) + ranges[i].first;
    const Word* const now = words + ranges[i].first;
    std::vector<uint32_t> positions;
    std::vector<Word> steps;
    for (uint32_t at = 0; at < ranges[i].count; ++at) {
      if (old[at] == now[at]) continue;
      positions.push_back(at);
      steps.push_back(step_between(old[at], now[at], is_floating(dtype)));
    }
    CHECK(chunks[i].before_hash == XXH3_64bits(old, bytes_of(ranges[i].count, dtype)));
    CHECK(chunks[i].after_hash == XXH3_64bits(now, bytes_of(ranges[i].count, dtype)));
    CHECK(bool(chunks[i].changes.positions == positions));
    CHECK(std::ranges::equal(chunks[i].changes.steps, std::as_bytes(std::span(steps))));
  }
}

TEST_SUITE("device") {
  TEST_CASE("any range of any view is read as the obvious loop gathers and casts it") {
    on_each_device([](const Space& space) {
      Random random(21);
      for (const DTypeInfo& from : all_dtypes()) {
        for (const DTypeInfo& to : all_dtypes()) {
          if (can_cast(from.dtype, to.dtype)) check_read(*space, random, from.dtype, to.dtype);
        }
      }
    });
  }

  TEST_CASE("a comparison lists the steps that the obvious loop finds, however sparse or dense they are") {
    on_each_device([](const Space& space) {
      Random random(22);
      for (const int64_t spacing : {1, 3, 100, 1'000'000}) {
        check_comparison<uint16_t>(*space, random, DType::bfloat16, kChunkElements + 301, spacing);
        check_comparison<uint8_t>(*space, random, DType::int8, pick(random, 1, 9000), spacing);
        check_comparison<uint32_t>(*space, random, DType::float32, pick(random, 1, 9), spacing);
        check_comparison<uint64_t>(*space, random, DType::int64, pick(random, 1, 9000), spacing);
      }
    });
  }
}

}  // namespace
}  // namespace pt2kit::test
