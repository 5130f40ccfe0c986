#include "pt2kit/diff.h"
#include "pt2kit/externalize.h"
#include "pt2kit/extract.h"
#include "pt2kit/make_delta.h"
#include "pt2kit/resident_model.h"
#include "pt2kit/verify.h"
#include "tests/support/allocation_faults.h"
#include "tests/support/check.h"
#include "tests/support/targets.h"

namespace pt2kit::test {
namespace {

TEST_CASE("running out of memory at any point is an error of that kind, and leaves no output") {
  const TemporaryFolder folder;
  const Path archive = folder / "a.pt2";
  const Path out = folder / "out";
  write_archive(archive, {{"w", DType::float32, Layout::row_major({2}), 0}}, {packed<float>({1, 2})});
  const DeltaPaths deltas = {write_tensors(folder / "delta", {floats_named("w", {3, 4})})};
  const Execution serial{.threads = 1};
  const MaterializeOptions filling{.weights = deltas, .device = "cuda"};
  const ExternalizeOptions everything{.min_bytes = 0};
  ResidentModel live(archive, {}, serial);
  const std::map<std::string, std::function<void()>> calls = {
      {"inspect", [&] { inspect(archive, {.stats = true}, serial); }},
      {"verify", [&] { verify(archive, {}, serial); }},
      {"diff", [&] { diff(archive, deltas[0], {}, serial); }},
      {"materialize", [&] { materialize(archive, out, filling, serial); }},
      {"externalize", [&] { externalize(archive, out, everything, serial); }},
      {"extract", [&] { extract(archive, out, {}, serial); }},
      {"make-delta", [&] { make_delta(archive, deltas[0], out, {}, serial); }},
      {"apply-delta", [&] { apply_delta(archive, deltas, out, {}, serial); }},
      {"in place", [&] { apply_delta_in_place(archive, deltas, {}, serial); }},
      {"load", [&] { const ResidentModel loaded(archive, {}, serial); }},
      {"prepare", [&] { live.prepare(deltas); }}};
  for (const auto& call : calls) {
    const std::string before = values_in(archive, "w");
    int64_t allowed = 0;
    for (;; ++allowed) {
      INFO(call.first, " after ", allowed, " allocations");
      std::filesystem::remove(out);
      const auto failure = with_allocations_limited(allowed, call.second);
      if (!failure) break;
      REQUIRE(failure == ErrorKind::out_of_memory);
      REQUIRE_FALSE(is_present(out));
      REQUIRE(values_in(archive, "w") == before);
    }
    CHECK(allowed > 50);
  }
}

}  // namespace
}  // namespace pt2kit::test
