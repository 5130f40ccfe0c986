#include "pt2kit/apply_delta.h"
#include "pt2kit/make_delta.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

size_t any_place(Random& random, const std::string& bytes) { return random() % bytes.size(); }

std::string damage_bytes(Random& random, std::string bytes) {
  if (bytes.empty()) return "x";
  const size_t at = any_place(random, bytes);
  switch (random() % 4) {
    case 0: flip_bit(random, bytes[at]); return bytes;
    case 1: return bytes.replace(at, 4, std::min<size_t>(4, bytes.size() - at), '\xff');
    case 2: return bytes.replace(at, 1, 1, bytes[any_place(random, bytes)]);
    default: return bytes.erase(at, random() % 8);
  }
}

TEST_CASE("a damaged packed delta is refused, or still gives the right result") {
  Random random(15);
  const TemporaryFolder folder;
  std::vector<TestWeight> weights;
  std::vector<std::string> before;
  std::vector<std::string> after;
  for (const size_t step : {1U, 37U, 640U}) {
    weights.push_back({"w" + std::to_string(step), DType::int16, Layout::row_major({40, 8}), before.size()});
    after.push_back(before.emplace_back(random_bytes(random, 640)));
    for (size_t at = 0; at < 640; at += step)
      after.back().replace(at, step == 640 ? 32 : 1, random_bytes(random, step == 640 ? 32 : 1));
  }
  write_archive(folder / "a.pt2", weights, before);
  write_archive(folder / "b.pt2", weights, after);
  make_delta(folder / "a.pt2", folder / "b.pt2", folder / "delta");
  const std::string sound = read_file(folder / "delta");
  std::map<std::string, int> outcomes;
  for (int round = 0; round < 600; ++round) {
    INFO("round ", round);
    write_file(folder / "delta", damage_bytes(random, sound));
    std::filesystem::remove(folder / "out.pt2");
    const std::string outcome =
        kind_and_error_of([&] { apply_delta(folder / "a.pt2", {folder / "delta"}, folder / "out.pt2"); });
    ++outcomes[outcome.substr(0, outcome.find(':'))];
    CHECK(is_present(folder / "out.pt2") == (outcome == "no error"));
    if (outcome == "no error") CHECK(bool(read_file(folder / "out.pt2") == read_file(folder / "b.pt2")));
  }
  // Some damage changes no byte, or only padding.
  CHECK(outcomes["no error"] > 0);
  CHECK(outcomes["damaged"] > 300);
}

}  // namespace
}  // namespace pt2kit::test
