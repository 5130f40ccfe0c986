#include <thread>
#include "formats/channel/assembled_file.h"
#include "pt2kit/channel.h"
#include "pt2kit/lent_tensors.h"
#include "pt2kit/verify.h"
#include "tests/support/workbench.h"

namespace pt2kit::test {
namespace {

/// Cuts a region into some that cover it, each time along any axis.
void cut_region(Random& random, const Region& region, int depth, std::vector<Region>& cuts) {
  if (depth == 0 || region.shape.empty()) return cuts.push_back(region);
  const auto axis = static_cast<size_t>(pick(random, 0, std::ssize(region.shape) - 1));
  Region low = region;
  Region high = region;
  low.shape[axis] = pick(random, 0, region.shape[axis]);
  high.origin[axis] += low.shape[axis];
  high.shape[axis] -= low.shape[axis];
  cut_region(random, low, depth - 1, cuts);
  cut_region(random, high, depth - 1, cuts);
}

TEST_CASE("the uncovered regions of a tensor are those that a count of each element shows") {
  Random random(27);
  for (int round = 0; round < 300; ++round) {
    const Shape whole{pick(random, 1, 4), pick(random, 1, 4), pick(random, 1, 4)};
    std::vector<Region> regions;
    for (int cutting = 0; cutting < 2; ++cutting) cut_region(random, Region::all_of(whole), 3, regions);
    std::erase_if(regions, [&](const Region& /*region*/) { return random() % 3 != 0; });
    std::vector<int> counts(static_cast<size_t>(element_count(whole)));
    const auto count = [&](const std::vector<Region>& some) {
      for (const Region& region : some) {
        for (int64_t at = 0; at < element_count(whole); ++at) {
          const Shape place{at / whole[2] / whole[1], at / whole[2] % whole[1], at % whole[2]};
          const auto has = [&](size_t i) {
            return intersect({place[i], 1}, {region.origin[i], region.shape[i]}).count > 0;
          };
          counts[static_cast<size_t>(at)] += has(0) && has(1) && has(2) ? 1 : 0;
        }
      }
    };
    count(regions);
    const std::optional<std::vector<Region>> rest = uncovered_regions(whole, regions);
    CHECK(rest.has_value() == (std::ranges::max(counts) <= 1));
    if (!rest) continue;
    count(*rest);
    CHECK(std::ranges::count(counts, 1) == std::ssize(counts));
  }
}

TEST_CASE("a tensor of a manifest must be covered by slices that lie in their parts") {
  const auto read = [](const std::string& slices) {
    return AssembledTensor::read(parse_json(R"({"shape": [2, 4], "slices": [)" + slices + "]}", "test"), {8, 4});
  };
  const auto slice = [](int part, int offset, int column, int width) {
    return fmt::format(R"({{"part": {}, "offset": {}, "origin": [0, {}], "shape": [2, {}]}})", part, offset, column,
                       width);
  };
  const Bytes file = assembled_bytes(memory_bytes("file", "head"), {read(slice(1, 0, 0, 1) + "," + slice(0, 2, 1, 3))},
                                     {memory_bytes("0", "..bcdfgh"), memory_bytes("1", "ae..")});
  CHECK(file->read_all(99) == "headabcdefgh");
  CHECK(file->read_string(6, 3) == "cde");
  for (const std::string& wrong : {slice(0, 0, 0, 3), slice(0, 1, 0, 4), slice(2, 0, 0, 4), slice(0, 0, 1, 4),
                                   slice(0, 0, 0, 3) + "," + slice(1, 0, 2, 2)})
    CHECK_THROWS_AS(read(wrong), Error);
}

/// A model whose tensors are cut at random among some ranks, each with a publisher of its own.
struct Ranks {
  struct Held {
    std::string name;
    Shape shape;
    std::string values;
    std::vector<Region> regions = {};
  };

  Ranks() {
    for (const Shape& shape : {Shape{700, 801}, Shape{3, 5, 7}, Shape{}, Shape{0, 2}})
      model.push_back({fmt::format("t{}", model.size()), shape, random_bytes(random, 2 * element_count(shape))});
    divide(3);
  }

  void divide(size_t count) {
    publishers.clear();
    while (publishers.size() < count) publishers.emplace_back(channel);
    for (Held& tensor : model) {
      tensor.regions.clear();
      cut_region(random, Region::all_of(tensor.shape), 3, tensor.regions);
    }
  }

  void train() {
    for (Held& tensor : model) {
      for (size_t at = random() % 9; at < tensor.values.size(); at += 1 + random() % 99) ++tensor.values[at];
    }
  }

  std::vector<TensorView> slices_of(size_t rank) const {
    std::vector<TensorView> views;
    for (const auto& [name, shape, values, regions] : model) {
      views.push_back({.name = name, .dtype = "int16", .shape = {0}, .whole_shape = shape});
      const Shape strides = Layout::row_major(shape).strides;
      for (size_t i = rank; i < regions.size(); i += publishers.size()) {
        const int64_t first = regions[i].count() == 0 ? 0 : regions[i].box_in(shape).position_of(0);
        views.push_back(
            {name, "int16", regions[i].shape, values.data() + 2 * first, strides, "cpu", shape, regions[i].origin});
      }
    }
    return views;
  }

  std::vector<PreparedPart> prepare(const NewVersion& version = {}) {
    std::vector<PreparedPart> parts;
    for (Publisher& publisher : publishers)
      parts.push_back(publisher.prepare_part(LentTensors(slices_of(parts.size())).path(), version));
    return parts;
  }

  PreparedPart next_part_of(size_t rank) {
    std::optional<PreparedPart> part = publishers[rank].prepare_next_part(LentTensors(slices_of(rank)).path());
    if (!part) throw std::runtime_error("the part needs the store");
    return std::move(*part);
  }

  std::vector<std::string> write(const std::vector<PreparedPart>& parts) {
    std::vector<std::string> descriptions;
    for (const PreparedPart& part : parts) descriptions.push_back(publishers[descriptions.size()].write_part(part));
    return descriptions;
  }

  void check_holds(const std::vector<Held>& expected, const std::string& version = {}) const {
    pull(channel, folder / "replica", {.at = version});
    for (const Held& tensor : expected) CHECK(bool(values_in(folder / "replica", tensor.name) == tensor.values));
  }

  Random random{27};
  TemporaryFolder folder;
  Path channel = folder / "channel";
  std::vector<Held> model;
  std::vector<Publisher> publishers;
};

TEST_CASE_FIXTURE(Ranks, "any division of a model among ranks gives the whole model") {
  for (size_t step = 0; step < 8; ++step) {
    if (step % 3 == 2) divide(1 + random() % 5);
    train();
    NewVersion version;
    version.adds_snapshot = step % 4 == 3;
    const PublishReport report = publishers[0].commit_parts(write(prepare(version)), version);
    CHECK(report.number == step + 1);
    CHECK((report.snapshot_bytes > 0) == (step == 0 || version.adds_snapshot));
    if (step % 2 == 1) std::filesystem::remove_all(folder / "replica");
    check_holds(model);
  }
  prune(channel, {.keep = 2, .grace_seconds = 0});
  CHECK(verify(channel).passed());
}

TEST_CASE_FIXTURE(Ranks, "parts are committed only together, and only on the version that they change") {
  publishers[0].commit_parts(write(prepare()));
  train();
  const std::vector<std::string> written = write(prepare());
  CHECK_THROWS_WITH(publishers[0].commit_parts({written[0], written[1]}), doctest::Contains("no rank gives"));
  CHECK_THROWS_WITH(publishers[0].commit_parts({written[0], written[1], written[2], written[1]}),
                    doctest::Contains("several ranks give"));
  CHECK_THROWS_WITH(publishers[0].commit_parts({"{}"}), doctest::Contains("the description of a part"));

  CHECK_THROWS_WITH(publishers[0].write_part(next_part_of(0)), doctest::Contains("must be prepared again"));
  Publisher(channel).commit_parts(written);
  const std::vector<Held> second = model;
  train();
  const std::vector<std::string> next = write(prepare());
  CHECK_THROWS_WITH(publishers[0].commit_parts({next[0], written[1], next[2]}),
                    doctest::Contains("different versions"));
  check_holds(second);
}

TEST_CASE_FIXTURE(Ranks, "the next parts are prepared while the last are committed" * doctest::test_suite("threads")) {
  publishers[0].commit_parts(write(prepare()));
  CHECK_FALSE(publishers[0].prepare_next_part(LentTensors(slices_of(0)).path()));
  std::vector<PreparedPart> parts = prepare();
  std::vector<std::vector<Held>> history{model};
  for (int step = 0; step < 4; ++step) {
    const std::jthread committing([this, last = std::exchange(parts, {})] { publishers[0].commit_parts(write(last)); });
    train();
    history.push_back(model);
    while (parts.size() < publishers.size()) parts.push_back(next_part_of(parts.size()));
  }
  for (size_t step = 0; step < 4; ++step) check_holds(history[step], std::to_string(step + 2));
}

}  // namespace
}  // namespace pt2kit::test
