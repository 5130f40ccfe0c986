// Slices in the caller's memory, against the same deltas on a file and an obvious loop over each box.

#include <deque>

#include "pt2kit/channel.h"
#include "tests/support/one_weight.h"

namespace pt2kit::test {
namespace {

/// A caller's buffers in one memory space, and what they should hold.
class CallersMemory {
 public:
  CallersMemory(std::shared_ptr<MemorySpace> space, DType dtype, Shape whole)
      : space_(std::move(space)), dtype_(dtype), whole_(std::move(whole)) {}

  /// The gaps of the layout hold random bytes, which must stay.
  void add(Random& random, const Shape& origin, const Layout& layout) {
    Part& part = parts_.emplace_back(Part{layout, positions_in_box(whole_, origin, layout.shape),
                                          random_bytes(random, bytes_of(layout.extent(), dtype_))});
    part.memory = space_->allocate(part.expected.size());
    write(part, part.expected);
    slices.push_back({.name = "w.weight",
                      .dtype = std::string(name_of(dtype_)),
                      .shape = layout.shape,
                      .data = part.memory.get() + (layout.count() == 0 ? 0 : bytes_of(layout.offset, dtype_)),
                      .origin = origin,
                      .strides = layout.strides});
  }

  /// Whether each slice has its box of these row-major values.
  bool holds(const std::string& values) {
    const size_t width = size_of(dtype_);
    return std::ranges::all_of(parts_, [&](Part& part) {
      const std::vector<int64_t> offsets = offsets_of(part.layout);
      for (size_t i = 0; i < offsets.size(); ++i)
        values.copy(&part.expected[bytes_of(offsets[i], dtype_)], width, bytes_of(part.positions[i], dtype_));
      return download(*space_, part.memory.get(), part.expected.size()) == part.expected;
    });
  }

  /// Flips a bit of the first slice's element `index`, as another program might.
  void tamper(size_t index) {
    Part& part = parts_.front();
    part.expected[bytes_of(offsets_of(part.layout).at(index), dtype_)] ^= 1;
    write(part, part.expected);
  }

  std::vector<Slice> slices;

 private:
  struct Part {
    Layout layout;
    std::vector<int64_t> positions;
    std::string expected;
    Allocation memory = {};
  };

  void write(const Part& part, const std::string& bytes) {
    space_->stream()->upload(part.memory.get(), as_bytes(bytes));
    space_->finish();
  }

  std::shared_ptr<MemorySpace> space_;
  DType dtype_;
  Shape whole_;
  std::deque<Part> parts_;
};

/// One random box in the tensor's first rows, and one in the rest.
CallersMemory random_slices(const std::shared_ptr<MemorySpace>& space, Random& random, DType dtype,
                            const Shape& whole) {
  CallersMemory memory(space, dtype, whole);
  const int64_t split = pick(random, 1, whole[0] - 1);
  for (const Range rows : {Range{0, split}, Range{split, whole[0] - split}}) {
    auto [origin, shape] = random_box(random, {rows.count, whole[1]});
    origin[0] += rows.first;
    memory.add(random, origin, random() % 2 == 0 ? Layout::row_major(shape) : random_layout(random, shape));
  }
  return memory;
}

/// The slices take each delta directly, or else follow a channel to which it is published.
void check_random_history(const std::shared_ptr<MemorySpace>& space, Random& random, DType dtype, const Shape& whole,
                          bool follows) {
  INFO(name_of(dtype), " ", shape_text(whole), follows ? " by a channel" : " by deltas");
  OneWeight bench(dtype, Layout::row_major(whole), random_bytes(random, bytes_of(element_count(whole), dtype)));
  const Path channel = bench.folder / "channel";
  PublishOptions any_values{kAnyBits};
  any_values.keep_copy = random() % 2 == 0;
  Publisher publisher(channel, any_values);
  if (follows) publisher.publish(bench.archive);
  CallersMemory memory = random_slices(space, random, dtype, whole);
  ResidentState model(follows ? channel : bench.archive, memory.slices, {{kAnyBits}}, {}, always(space));
  CHECK(memory.holds(values_in(bench.archive, "w.weight")));

  DeltaOptions options = kAnyValues;
  options.allow.emplace_back("unknown-base");
  for (int round = 0; round < 3; ++round) {
    const std::string before = values_in(bench.archive, "w.weight");
    DeltaPaths chain;
    for (int64_t left = pick(random, 1, 2); left > 0; --left) {
      chain.push_back(bench.random_delta(random, bench.archive));
      apply_delta(bench.archive, {chain.back()}, bench.archive, kAnyValues);
      if (follows) publisher.publish_delta({chain.back()});
    }
    const auto staged = follows ? model.prepare_pull(channel, {}, kAnyValues) : model.prepare(chain, options);
    CHECK(std::ranges::none_of(staged->report.warnings,
                               [](const std::string& line) { return line.starts_with("all the weights"); }));
    CHECK(memory.holds(before));
    model.commit(*staged);
    CHECK(memory.holds(values_in(bench.archive, "w.weight")));
    CHECK(model.verify().passed());
  }
}

TEST_SUITE("device") {
  TEST_CASE("slices of any box and layout take every form of delta as a file does") {
    on_each_device([](const std::shared_ptr<MemorySpace>& space) {
      Random random(33);
      for (int round = 0; round < 20; ++round) {
        const DType dtype =
            std::array{DType::uint8, DType::bfloat16, DType::float32, DType::int64, DType::complex64}[round % 5];
        check_random_history(space, random, dtype, {pick(random, 2, 40), pick(random, 1, 30)}, round % 2 == 0);
      }
      for (const bool follows : {false, true})
        check_random_history(space, random, DType::bfloat16, {1201, 701}, follows);
    });
  }

  TEST_CASE("a slice of columns refuses a wrong base, and takes a replay as a file does") {
    on_each_device([](const std::shared_ptr<MemorySpace>& space) {
      Random random(34);
      const Layout layout = Layout::row_major({20, 30});
      const std::string first = random_bytes(random, 600);
      OneWeight bench(DType::uint8, layout, first);
      CallersMemory memory(space, DType::uint8, layout.shape);
      memory.add(random, {0, 10}, Layout::row_major({20, 5}));
      ResidentState model(bench.archive, memory.slices, {}, {}, always(space));
      const std::string second = changed_storage(random, first, DType::uint8, layout, 0.45);

      // The other base differs only outside the slice.
      std::string other = first;
      other[0] ^= 1;
      bench.save(bench.folder / "other.pt2", other);
      CHECK_FAILS(model.prepare({bench.packed_to(second, bench.folder / "other.pt2")}, {}), "not the base");
      const Path step = bench.packed_to(second, bench.archive);
      model.commit(*model.prepare({step}, {}));
      const auto replay = model.prepare({step}, {});
      check_mentions(replay->report.notes.at(0), "applied before");
      model.commit(*replay);
      CHECK(memory.holds(second));

      // Rows for the other columns leave the chunk's hash unknown.
      model.commit(*model.prepare({bench.random_scatter(random, true)}, {}));
      CHECK_FAILS(model.prepare({step}, {}), "unknown-base");
    });
  }

  TEST_CASE("verify finds a bit that another program flipped, even after more deltas, and a pull then mends it") {
    on_each_device([](const std::shared_ptr<MemorySpace>& space) {
      Random random(35);
      const Layout layout = Layout::row_major({20, 30});
      OneWeight bench(DType::int16, layout, random_bytes(random, 1200));
      const Path channel = bench.folder / "channel";
      Publisher publisher(channel, {});
      publisher.publish(bench.archive);
      CallersMemory memory(space, DType::int16, layout.shape);
      memory.add(random, {3, 4}, {{10, 7}, {1, 11}});
      ResidentState model(channel, memory.slices, {}, {}, always(space));
      REQUIRE(memory.holds(values_in(channel, "w.weight")));

      memory.tamper(69);
      publisher.publish_delta({bench.packed_to(random_bytes(random, 1200), bench.archive)});
      model.commit(*model.prepare_pull(channel, {}, {}));
      const VerifyReport report = model.verify();
      REQUIRE(report.findings.size() == 1);
      CHECK(report.findings[0].subject == "w.weight");
      CHECK(report.bytes_checked == 140);
      CHECK(model.provenance().is_modified);
      model.commit(*model.prepare_pull(channel, {}, {}));
      CHECK(memory.holds(values_in(channel, "w.weight")));
      CHECK(model.verify().passed());
      CHECK_FALSE(model.provenance().is_modified);
    });
  }
}

}  // namespace
}  // namespace pt2kit::test
