#include <xxhash.h>

#include <numeric>

#include "formats/numeric/cast.h"
#include "gpu/device_stats.h"
#include "tests/support/devices.h"

namespace pt2kit::test {
namespace {

using Space = std::shared_ptr<MemorySpace>;

Allocation upload(MemorySpace& space, const std::string& bytes, size_t piece = Stream::kLargestTile,
                  bool verify = true) {
  Allocation memory = space.allocate(bytes.size());
  for (size_t at = 0; at < bytes.size(); at += piece) {
    const size_t size = std::min(piece, bytes.size() - at);
    std::invoke(verify ? &Stream::write_verified : &Stream::write, space.stream(), memory.get() + at, size,
                [&](std::byte* out) { std::memcpy(out, &bytes[at], size); });
  }
  space.finish();
  return memory;
}

void check_cast(MemorySpace& space, Random& random, DType from, DType to) {
  INFO(name_of(from), " to ", name_of(to));
  const int64_t count = pick(random, 1, 3000);
  const std::string in = random_bytes(random, bytes_of(count, from));
  std::string expected(bytes_of(count, to), '\0');
  CastTally wanted;
  cast(from, as_bytes(in).data(), to, as_writable(expected).data(), static_cast<size_t>(count), wanted);
  const size_t shift = bytes_of(pick(random, 0, 1), to);  // Off the 16-byte path.
  const Allocation out = space.allocate(expected.size() + shift);
  CastTally found;
  space.stream()->write_cast(out.get() + shift, Tensor::view(from, memory_bytes("in", in), Layout::row_major({count})),
                             {0, count}, to, [&](const CastTally& tally) { found.merge(tally); });
  space.finish();
  CHECK(std::tie(found.nan, found.overflow, found.inexact, found.flushed, found.max_error) ==
        std::tie(wanted.nan, wanted.overflow, wanted.inexact, wanted.flushed, wanted.max_error));
  CHECK(bool(download(space, out.get() + shift, expected.size()) == expected));
}

void check_moves(MemorySpace& space, Random& random, int round) {
  const DType dtype = component_of(all_dtypes()[random() % all_dtypes().size()].dtype);
  const Shape shape = {pick(random, 3, 400), pick(random, 1, 4) * (round % 2 == 0 ? 16 : 3)};
  Layout layout = round % 4 < 2 ? Layout::row_major(shape) : random_layout(random, shape);
  layout.offset = 0;
  const std::string before = random_bytes(random, bytes_of(layout.extent(), dtype));
  const int64_t run = round % 3 == 0 ? shape[1] : 1;
  std::vector<uint32_t> ids(static_cast<size_t>(layout.count() / run));
  std::iota(ids.begin(), ids.end(), 0);
  const bool by_ids = round % 3 != 2;
  if (by_ids) std::shuffle(ids.begin(), ids.end(), random);
  ids.erase(ids.begin(), ids.begin() + pick(random, 0, std::ssize(ids) / 2));
  const int64_t skipped = pick(random, 0, 1) * pick(random, 0, run - 1);
  const int64_t count = std::ssize(ids) * run - skipped - pick(random, 0, 1) * pick(random, 0, run - 1);
  const std::string values = random_bytes(random, bytes_of(count, dtype));
  const std::vector<int64_t> offsets = offsets_of(layout);
  std::string after = before;
  std::string replaced;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t position = ids[static_cast<size_t>((skipped + i) / run)] * run + (skipped + i) % run;
    const size_t at = bytes_of(offsets[static_cast<size_t>(position)], dtype);
    replaced.append(before, at, size_of(dtype));
    after.replace(at, size_of(dtype), values, bytes_of(i, dtype), size_of(dtype));
  }

  const Allocation live = upload(space, before);
  const Allocation staged_ids = upload(space, packed(ids));
  const Allocation gathered = space.allocate(values.size());
  const Allocation staged = upload(space, values);
  Move move{.packed = gathered.get(),
            .count = static_cast<uint32_t>(count),
            .word_bytes = static_cast<uint32_t>(size_of(dtype)),
            .base = live.get(),
            .positions =
                by_ids ? Positions{0, reinterpret_cast<uint32_t*>(staged_ids.get()), run, skipped} : Positions{ids[0]},
            .view = strided_view(layout)};
  space.stream()->move(move, Direction::gather);
  move.packed = staged.get();
  Staging staging(space, 0);
  const std::unique_ptr<Commit> commit = space.plan_commit({{move}}, staging);
  space.finish();
  CHECK(bool(download(space, gathered.get(), replaced.size()) == replaced));
  commit->start({});
  commit->finish(Job());
  CHECK(bool(download(space, live.get(), after.size()) == after));
}

struct Sample {
  DType dtype;
  Layout layout;
  std::string storage;
};

/// Floats about a mean that is far larger than their deviation, with a few zeros and no NaN.
Sample ordinary_sample(Random& random, DType dtype, int64_t count) {
  std::normal_distribution<float> normal(100, 8);
  std::vector<float> values(static_cast<size_t>(count));
  for (float& value : values) value = pick(random, 0, 999) == 0 ? 0 : normal(random);
  Sample sample{dtype, Layout::row_major({count}), std::string(bytes_of(count, dtype), '\0')};
  CastTally ignored;
  cast(DType::float32, std::as_bytes(std::span(values)).data(), dtype, as_writable(sample.storage).data(),
       values.size(), ignored);
  return sample;
}

void check_summary(const Sample& sample, const Summary& found) {
  const DType dtype = sample.dtype;
  INFO(name_of(dtype), " ", shape_text(sample.layout.shape));
  const std::string values = gather(sample.storage, dtype, sample.layout);
  Summary wanted;
  for (size_t i = 0; i < values.size() / size_of(dtype); ++i) {
    const double value =
        wanted.moments.add(load_element(as_bytes(values).data(), i, size_of(dtype)), info(dtype).format, 1);
    if (is_finite(value) && value != 0) ++wanted.magnitudes[magnitude_bin(value)];
  }
  const auto counts = [](const Moments& m) {
    return std::tie(m.nan, m.positive_infinity, m.negative_infinity, m.finite, m.zeros, m.min_key, m.max_key);
  };
  CHECK(counts(found.moments) == counts(wanted.moments));
  CHECK(found.magnitudes == wanted.magnitudes);
  if (dtype == DType::float64) return;  // Random bits overflow the sums.
  CHECK(found.moments.mean == doctest::Approx(wanted.moments.mean).epsilon(1e-7));
  CHECK(found.moments.squared_deviations == doctest::Approx(wanted.moments.squared_deviations).epsilon(1e-9));
}

void check_summaries(MemorySpace& space, const std::vector<Sample>& samples) {
  std::vector<Allocation> memory;
  std::vector<DeviceView> views;
  for (const auto& [dtype, layout, storage] : samples) {
    std::byte* base = memory.emplace_back(upload(space, storage, Stream::kLargestTile, false)).get();
    views.push_back({base + bytes_of(layout.offset, dtype), dtype, {layout.shape, layout.strides}});
  }
  size_t reported = 0;
  space.summarize(views, Job(), [&](size_t index, const Summary& found) {
    CHECK(index == reported++);
    check_summary(samples[index], found);
  });
  CHECK(reported == samples.size());
}

TEST_SUITE("device") {
  TEST_CASE("casts equal the CPU's, bit for bit and count for count") {
    on_each_device([](const Space& space) {
      Random random(8);
      for (const DTypeInfo& from : all_dtypes()) {
        for (const DTypeInfo& to : all_dtypes()) {
          if (can_cast(from.dtype, to.dtype)) check_cast(*space, random, from.dtype, to.dtype);
        }
      }
    });
  }

  TEST_CASE("rows, elements and runs are gathered from and land where the obvious loop says, in any layout") {
    on_each_device([](const Space& space) {
      Random random(9);
      for (int round = 0; round < 120; ++round) check_moves(*space, random, round);
    });
  }

  TEST_CASE("statistics equal those of the obvious loop") {
    on_each_device([](const Space& space) {
      Random random(10);
      std::vector<Sample> samples;
      for (const DTypeInfo& type : all_dtypes()) {
        if (is_complex(type.dtype)) continue;
        for (const Layout& layout :
             {Layout::row_major({30'001}), random_layout(random, {37, 5, 11}), Layout{{900}, {1}, 1}})
          samples.push_back({type.dtype, layout, random_bytes(random, bytes_of(layout.extent(), type.dtype))});
        if (is_floating(type.dtype)) samples.push_back(ordinary_sample(random, type.dtype, 140'003));
      }
      std::shuffle(samples.begin(), samples.end(), random);
      check_summaries(*space, samples);
    });
  }

  TEST_CASE("statistics cover more tensors than one wait does") {
    on_each_device([](const Space& space) {
      Random random(16);
      std::vector<Sample> samples;
      while (samples.size() <= kSummariesAtOnce)
        samples.push_back(ordinary_sample(random, DType::float32, pick(random, 1, 9)));
      check_summaries(*space, samples);
    });
  }

  TEST_CASE("statistics of a tensor with more pieces than a block has threads") {
    on_each_device([](const Space& space) {
      // Stride 0 makes it long without making it large.
      constexpr int64_t kHalf = 4'300'000;
      const Allocation live = upload(*space, packed<int64_t>({-2, 6}));
      const DeviceView view{live.get(), DType::int64, {{2, kHalf}, {1, 0}}};
      Summary found;
      space->summarize({&view, 1}, Job(), [&](size_t /*index*/, const Summary& summary) { found = summary; });
      CHECK(found.moments.finite == 2 * kHalf);
      CHECK(found.moments.mean == doctest::Approx(2).epsilon(1e-9));
      CHECK(found.moments.squared_deviations == doctest::Approx(16 * 2 * kHalf).epsilon(1e-9));
    });
  }

  TEST_CASE("the device's hash is xxHash's, at every short length and at any alignment") {
    on_each_device([](const Space& space) {
      Random random(17);
      const std::string bytes = random_bytes(random, 200'000);
      const Allocation live = upload(*space, bytes, Stream::kLargestTile, false);
      std::vector<uint32_t> sizes(330);
      std::iota(sizes.begin(), sizes.end(), 1);
      for (const uint32_t edge : {1024U, 2048U, 65'536U, 66'560U, 131'072U})
        sizes.insert(sizes.end(), {edge - 1, edge, edge + 1, edge + 64, edge + 65});
      uint64_t foreign = 0;
      for (const uint32_t size : sizes) {
        for (const size_t offset : {size_t{0}, random() % 15 + 1}) {
          const uint64_t hash = XXH3_64bits(bytes.data() + offset, size);
          const ChunkSteps right{
              .values = live.get() + offset, .word_count = size, .base_hash = hash, .result_hash = hash};
          ChunkSteps wrong = right;
          wrong.base_hash = wrong.result_hash = hash ^ 1;
          space->stream()->take_steps(DType::uint8, std::array{right, wrong}, [&foreign, size](const StepTally& tally) {
            CHECK_MESSAGE(tally.foreign_chunks == 1, size);
            foreign += tally.foreign_chunks;
          });
        }
      }
      space->finish();
      CHECK(foreign == 2 * sizes.size());
    });
  }

  TEST_CASE("many more writes than a stream has room to verify all arrive") {
    on_each_device([](const Space& space) {
      Random random(11);
      const std::string bytes = random_bytes(random, 100'003);
      CHECK(bool(download(*space, upload(*space, bytes, 301).get(), bytes.size()) == bytes));
    });
  }
}

TEST_CASE("positions past 32 bits are not truncated") {
  const StridedView view = strided_view({{3, 1LL << 33}, {1, 3}});
  CHECK(view.offset_of((2LL << 33) + (1LL << 32)) == 2 + (3LL << 32));
}

TEST_CASE("the simulated device catches a missing wait") {
  Random random(12);
  const std::string bytes = random_bytes(random, 3 * Stream::kLargestTile);
  const auto device = std::make_shared<SimulatedDevice>();
  const Space space = make_device_space(device, 1);
  device->skips_waits = true;
  const Allocation memory = upload(*space, bytes, Stream::kLargestTile, false);
  device->wait_for_all();
  device->skips_waits = false;
  // The first of the two streams was filled again before its copy ran.
  CHECK(bool(download(*space, memory.get(), 1000) == bytes.substr(2 * Stream::kLargestTile, 1000)));
}

TEST_CASE("the checksum catches bytes that change on the way") {
  const auto device = std::make_shared<SimulatedDevice>();
  device->corrupts_uploads = true;
  CHECK_FAILS(upload(*make_device_space(device, 1), std::string(5000, 'x')), "not those that were sent");
}

TEST_CASE("a GPU that is not there is an error that names it") {
  CHECK_FAILS(open_space({"cuda", 100}, 1), "cuda:100 is not available");
}

}  // namespace
}  // namespace pt2kit::test
