// Deltas on live weights, against the same deltas on a file and against obvious loops.

#include <cmath>

#include "formats/numeric/cast.h"
#include "tests/support/one_weight.h"

namespace pt2kit::test {
namespace {

using Space = std::shared_ptr<MemorySpace>;

std::vector<std::string> figures_of(const ChangeReport& report) {
  std::vector<std::string> figures;
  for (const TensorChange& change : report.changes) {
    figures.push_back(fmt::format("{}: {} {} {} {} {} {}", change.form, change.elements, change.max_error,
                                  change.flushed_to_zero, change.saturated, change.nan, change.erased));
  }
  return figures;
}

void check_random_chain(const Space& space, Random& random, DType dtype, const Layout& layout) {
  INFO(name_of(dtype), " ", shape_text(layout.shape), " with strides ", shape_text(layout.strides));
  OneWeight bench(dtype, layout, random_bytes(random, bytes_of(layout.extent(), dtype)));
  ResidentState model(bench.archive, {{kAnyBits}}, {}, always(space));
  const Path next = bench.folder / "next.pt2";
  DeltaPaths chain;
  for (int64_t left = pick(random, 1, 4); left > 0; --left) {
    chain.push_back(bench.random_delta(random, chain.empty() ? bench.archive : next));
    apply_delta(bench.archive, chain, next, kAnyValues);
  }
  const auto staged = model.prepare(chain, kAnyValues);
  CHECK(figures_of(staged->report) == figures_of(check_delta(bench.archive, chain, kAnyValues)));
  CHECK(bool(live_values(*space, model, "w.weight") == values_in(bench.archive, "w.weight")));
  model.commit(*staged);
  // The whole storage, so that a write into a gap shows too.
  CHECK(bool(model.weights.target.storages[0].bytes->read_all(UINT64_MAX) ==
             archive_at(next).storages[0].bytes->read_all(UINT64_MAX)));
  CHECK(model.verify().passed());
}

double relative_change_by_loop(DType dtype, const std::string& before, const std::string& after) {
  const NumberFormat format = info(component_of(dtype)).format;
  long double moved = 0;
  long double size = 0;
  for (size_t i = 0; i < before.size() / format.bytes; ++i) {
    const long double old = to_double(load_element(as_bytes(before).data(), i, format.bytes), format);
    if (!std::isfinite(old)) continue;
    moved += std::pow(to_double(load_element(as_bytes(after).data(), i, format.bytes), format) - old, 2);
    size += old * old;
  }
  return static_cast<double>(
      std::sqrt(moved / std::max(size, 1e-6L * static_cast<long double>(before.size()) / size_of(dtype))));
}

/// Says whether the chain had a change that a limit can be set beside.
bool check_limit_on_chain(const Space& space, Random& random, DType dtype, const Layout& layout) {
  INFO(name_of(dtype), " ", shape_text(layout.shape), " with strides ", shape_text(layout.strides));
  OneWeight bench(dtype, layout, random_values(random, dtype, layout.extent()));
  ResidentState model(bench.archive, {{kAnyBits}}, {}, always(space));
  const Path next = bench.folder / "next.pt2";
  DeltaPaths chain;
  for (int64_t left = pick(random, 1, 2); left > 0; --left) {
    chain.push_back(bench.random_delta(random, chain.empty() ? bench.archive : next));
    apply_delta(bench.archive, chain, next, kAnyValues);
  }
  const auto judged_in = [&](const Path& archive) {
    const std::string all = values_in(archive, "w.weight");
    const uint64_t row_bytes = bytes_of(layout.shape[1], dtype);
    std::string rows;
    for (const int64_t row : bench.named_rows) rows += all.substr(static_cast<uint64_t>(row) * row_bytes, row_bytes);
    return bench.row_deltas == chain.size() ? rows : all;
  };
  const double change = relative_change_by_loop(dtype, judged_in(bench.archive), judged_in(next));
  if (change == 0) return false;
  DeltaOptions options = kAnyValues;
  options.max_change = std::isfinite(change) ? change * 0.999 : 1e300;
  check_mentions(error_of([&] { model.prepare(chain, options); }), "--max-change");
  check_mentions(error_of([&] { check_delta(bench.archive, chain, options); }), "--max-change");
  if (!std::isfinite(change)) return false;
  options.max_change = change * 1.001;
  CHECK(error_of([&] { check_delta(bench.archive, chain, options); }) == "no error");
  model.commit(*model.prepare(chain, options));
  CHECK(bool(live_values(*space, model, "w.weight") == values_in(next, "w.weight")));
  return true;
}

/// Both must refuse, in the same words.
void check_same_refusal(ResidentState& model, const Path& archive, const Path& delta, const std::string& words) {
  const std::string refusal = error_of([&] { model.prepare({delta}, {}); });
  check_mentions(refusal, words);
  CHECK(refusal == error_of([&] { check_delta(archive, {delta}); }));
}

TestTensor filled(const Shape& shape, float value) {
  return {"", DType::float32, shape, packed(std::vector(static_cast<size_t>(element_count(shape)), value))};
}

TEST_SUITE("device") {
  TEST_CASE("any chain of deltas gives the bytes and the report that it gives in a file, in any dtype and layout") {
    on_each_device([](const Space& space) {
      Random random(18);
      for (int round = 0; round < 6; ++round) {
        for (const DTypeInfo& type : all_dtypes()) {
          if (type.schema_code == kNoSchemaCode) continue;  // An archive cannot hold this dtype.
          const Shape shape = {pick(random, 1, 70), pick(random, 1, 2) * (round % 3 == 0 ? 16 : pick(random, 1, 20))};
          check_random_chain(space, random, type.dtype,
                             round % 2 == 0 ? Layout::row_major(shape) : random_layout(random, shape));
        }
      }
    });
  }

  TEST_CASE("a limit on the change refuses just what an obvious loop finds to be past it") {
    on_each_device([](const Space& space) {
      Random random(31);
      int judged = 0;
      for (int round = 0; round < 12; ++round) {
        for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16, DType::float8_e4m3fnuz,
                                  DType::complex64, DType::int16}) {
          const Shape shape = {pick(random, 1, 40), round == 0 ? 30'011 : pick(random, 1, 30)};
          judged += check_limit_on_chain(space, random, dtype,
                                         round % 2 == 0 ? Layout::row_major(shape) : random_layout(random, shape))
                        ? 1
                        : 0;
        }
      }
      CHECK(judged > 25);
    });
  }

  TEST_CASE("rows that cross from one tile or chunk into the next change as they do in a file") {
    on_each_device([](const Space& space) {
      Random random(19);
      for (const DType dtype : {DType::complex128, DType::float32, DType::complex64})
        check_random_chain(space, random, dtype, Layout::row_major({7, dtype == DType::float32 ? 150'001 : 75'011}));
    });
  }

  TEST_CASE("a tile may hold chunks that are unchanged, listed and dense") {
    on_each_device([](const Space& space) {
      Random random(20);
      const std::string before = random_bytes(random, 6 * kChunkElements + 500);
      OneWeight bench(DType::uint8, Layout::row_major({std::ssize(before)}), before);
      std::string after = before;
      after.replace(2 * kChunkElements, kChunkElements, random_bytes(random, kChunkElements));
      for (const int64_t at : {int64_t{7}, 4 * kChunkElements, 6 * kChunkElements + 4})
        flip_bit(random, after[static_cast<size_t>(at)]);
      ResidentState model(bench.archive, {{kAnyBits}}, {}, always(space));
      const auto staged = model.prepare({bench.packed_to(after, bench.archive)}, {});
      CHECK(staged->report.bytes_written == kChunkElements + 3);
      model.commit(*staged);
      CHECK(bool(live_values(*space, model, "w.weight") == after));
    });
  }

  TEST_CASE("a LoRA is summed in order of rank, in float32 with no fused rounding") {
    on_each_device([](const Space& space) {
      constexpr int64_t kRows = 37, kRank = 16, kColumns = 45;
      Random random(21);
      const TestTensor base = random_floats(random, {kRows, kColumns});
      const TestTensor b = random_floats(random, {kRows, kRank});
      const TestTensor a = random_floats(random, {kRank, kColumns});
      const auto at = [](const TestTensor& tensor, int64_t index) {
        return load<float>(tensor.data.data() + 4 * index);
      };
      std::vector<float> expected;
      for (int64_t i = 0; i < kRows * kColumns; ++i) {
        float product = 0;
        for (int64_t k = 0; k < kRank; ++k)
          product += at(b, i / kColumns * kRank + k) * at(a, k * kColumns + i % kColumns);
        expected.push_back(at(base, i) + 0.75F * product);
      }
      OneWeight bench(DType::float32, Layout::row_major(base.shape), base.data);
      ResidentState model(bench.archive, {{kAnyBits}}, {}, always(space));
      model.commit(*model.prepare({write_lora(bench.next_path(), "w", b, a)}, {}));
      CHECK(bool(live_values(*space, model, "w.weight") == packed(expected)));
    });
  }

  TEST_CASE("a LoRA makes the same NaNs on every processor") {
    on_each_device([](const Space& space) {
      OneWeight bench(DType::float32, Layout::row_major({1, 3}), packed<uint32_t>({0xff800000, 0xff800123, 0}));
      ResidentState model(bench.archive, {{kAnyBits}}, {}, always(space));
      const TestTensor a{"", DType::float32, {1, 3}, packed<uint32_t>({0x7f800000, 0, 0xffc00456})};
      model.commit(*model.prepare({write_lora(bench.next_path(), "w", filled({1, 1}, 1), a)}, kAnyValues));
      CHECK(live_values(*space, model, "w.weight") == packed<uint32_t>({0x7fc00000, 0xffc00123, 0x7fc00000}));
    });
  }

  TEST_CASE("a wrong base, damage, a NaN and an overflow are refused as for a file, and a replay writes nothing") {
    on_each_device([](const Space& space) {
      const auto ones_but = [](size_t index, uint16_t bits) {
        std::vector<uint16_t> values(600, 0x3c00);
        values[index] = bits;
        return packed(values);
      };
      OneWeight bench(DType::float16, Layout::row_major({20, 30}), ones_but(0, 0));
      ResidentState model(bench.archive, {{kAnyBits}}, {}, always(space));
      const auto check = [&](const Path& delta, const std::string& words) {
        check_same_refusal(model, bench.archive, delta, words);
      };
      const Path other = bench.folder / "other.pt2";
      bench.save(other, ones_but(599, 0));
      check(bench.packed_to(ones_but(5, 0), other), "not the base");
      check(bench.packed_to(ones_but(0, 0x7e00), bench.archive), "1 NaN");
      check(write_lora(bench.next_path(), "w", filled({20, 1}, 300), filled({1, 30}, 300)), "600 float32 values");
      check(write_lora(bench.next_path(), "w", filled({20, 1}, 1e30F), filled({1, 30}, 1e30F)), "would overflow");
      check(write_lora(bench.next_path(), "w", filled({20, 1}, 0), filled({1, 30}, INFINITY)), "600 NaNs");

      const Path sound = bench.packed_to(ones_but(0, 7), bench.archive);
      std::string damaged = read_file(sound);
      damaged[sizeof(uint64_t) + load<uint64_t>(damaged.data())] ^= 1;  // The first byte of the payloads.
      write_file(bench.folder / "damaged", damaged);
      check(bench.folder / "damaged", "does not match its hash");

      model.commit(*model.prepare({sound}, {}));
      const auto replay = model.prepare({sound}, {});
      check_mentions(replay->report.notes.at(0), "applied before");
      CHECK(replay->report.bytes_written == 0);
      model.commit(*replay);
      CHECK(live_values(*space, model, "w.weight") == ones_but(0, 7));
    });
  }

  TEST_CASE("rows for two names of a tie are checked against each other") {
    on_each_device([](const Space& space) {
      Workbench bench;
      ResidentState model(bench.archive, {{kAnyBits}}, {}, always(space));
      const auto both = [&](float second) {
        std::vector<TestTensor> tensors;
        for (const auto& [name, value] : {std::pair("table.weight", 1.0F), std::pair("tied.weight", second)}) {
          tensors.push_back({fmt::format("{}.rows", name), DType::int64, {2}, packed<int64_t>({4000, 3})});
          tensors.emplace_back(filled({2, Workbench::kColumns}, value)).name = fmt::format("{}.values", name);
        }
        return write_tensors(bench.folder / "both", tensors);
      };
      check_same_refusal(model, bench.archive, both(2), "different values");
      const auto staged = model.prepare({both(1)}, {});
      CHECK(staged->report.bytes_written == 400);
      model.commit(*staged);
      CHECK(live_values(*space, model, "tied.weight").substr(600, 200) == packed(std::vector<uint16_t>(100, 0x3f80)));
    });
  }
}

}  // namespace
}  // namespace pt2kit::test
