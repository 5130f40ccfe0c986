#include "formats/packed/step_sum.h"
#include "formats/packed/chunk_difference.h"
#include "formats/packed/steps.h"
#include "tests/support/check.h"
#include "tests/support/files.h"

namespace pt2kit::test {
namespace {

TEST_CASE("the sum of many deltas' steps leads from the first values to the last") {
  Random random(21);
  for (int round = 0; round < 200; ++round) {
    const DType dtype =
        std::array{DType::uint8, DType::bfloat16, DType::float32, DType::int64, DType::complex64}[round % 5];
    const Layout layout = Layout::row_major({pick(random, 1, 40), 30});
    const std::string first = random_values(random, dtype, layout.count());
    std::string last = first;
    StepSum sum(dtype, layout.count());
    for (int64_t left = pick(random, 1, 6); left > 0; --left) {
      const std::string next = random() % 5 == 0 ? first
                                                 : changed_storage(random, last, dtype, layout,
                                                                   std::array{0.003, 0.003, 0.05, 1.0}[random() % 4]);
      ChunkDifference difference(dtype, {0, layout.count()});
      difference.add({0, layout.count()}, as_bytes(last).data(), as_bytes(next).data());
      const CodedChunk coded = difference.encode(30);
      if (coded.changed > 0) sum.add(decode_chunk(dtype, coded.mode, coded.payload, layout.count()));
      last = next;
    }
    const DecodedChunk total = sum.total();
    const DType word = component_of(dtype);
    std::string values = first;
    StepTally tally;
    take_steps(word,
               {.values = as_writable(values).data(),
                .positions = total.positions.empty() ? nullptr : total.positions.data(),
                .steps = total.steps.data(),
                .word_count = static_cast<uint32_t>(values.size() / size_of(word)),
                .step_count = static_cast<uint32_t>(total.steps.size() / size_of(word)),
                .base_hash = hash_of(as_bytes(first))},
               tally);
    CHECK(bool(values == last));
    CHECK(std::ranges::adjacent_find(total.positions, std::greater_equal<>()) == total.positions.end());
  }
}

}  // namespace
}  // namespace pt2kit::test
