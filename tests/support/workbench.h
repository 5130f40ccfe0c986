#pragma once

#include "formats/numeric/cast.h"
#include "lib/resident/resident_state.h"
#include "pt2kit/make_delta.h"
#include "tests/support/devices.h"

namespace pt2kit::test {

inline SpaceOpener always(const std::shared_ptr<MemorySpace>& space) {
  return [space](const Device& /*device*/, unsigned /*threads*/) { return space; };
}

inline const Execution kOneThread{.threads = 1, .on_progress = {}, .cancel = nullptr};

/// For tests whose values are random bits, which may well be NaNs, or too large for any adapter to move.
inline const ValueRules kAnyBits{.saturate = true, .allow_nan = true, .allow = {"erased-adapter", "second-adapter"}};

/// Random values, with zero in the place of each infinity.
inline std::string finite_values(Random& random, DType dtype, int64_t count) {
  std::string values = random_values(random, dtype, count);
  for (size_t at = 0; at < values.size(); at += size_of(dtype)) {
    if (count_non_finite(dtype, as_bytes(values).data() + at, 1).infinite > 0)
      values.replace(at, size_of(dtype), size_of(dtype), '\0');
  }
  return values;
}

inline std::string live_values(MemorySpace& space, const ResidentState& model, const std::string& name) {
  const ResidentTensor& tensor = model.weights.tensors[model.weights.tensor_index.at(name)];
  const DType dtype = dtype_named(tensor.dtype);
  const Layout layout{tensor.shape, tensor.strides};
  return gather(download(space, tensor.data.get(), bytes_of(layout.extent(), dtype)), dtype, layout);
}

/// A table of two chunks with a tied name, a transposed view, and two views that overlap.
struct Workbench {
  static constexpr int64_t kRows = 4001;
  static constexpr int64_t kColumns = 100;

  Workbench() {
    const Layout table = Layout::row_major({kRows, kColumns});
    write_archive(archive,
                  {{"table.weight", DType::bfloat16, table, 0},
                   {"tied.weight", DType::bfloat16, table, 0},
                   {"turned", DType::float16, {{30, 20}, {1, 30}}, 1},
                   {"all", DType::int32, Layout::row_major({9}), 2},
                   {"part", DType::int32, {{3}, {2}, 1}, 2}},
                  {finite_values(random, DType::bfloat16, kRows * kColumns), finite_values(random, DType::float16, 600),
                   random_bytes(random, 36)});
  }

  Path rows(const std::vector<int64_t>& ids, float value) {
    const std::vector<float> values(ids.size() * kColumns, value);
    return write_tensors(folder / fmt::format("rows{}", ++files),
                         {{"table.weight.rows", DType::int64, {std::ssize(ids)}, packed(ids)},
                          {"table.weight.values", DType::float32, {std::ssize(ids), kColumns}, packed(values)}});
  }

  Path wholes() {
    return write_tensors(folder / fmt::format("wholes{}", ++files),
                         {{"turned", DType::float8_e5m2, {30, 20}, finite_values(random, DType::float8_e5m2, 600)},
                          {"part", DType::int8, {3}, random_bytes(random, 3)}});
  }

  Path lora() {
    return write_lora(folder / fmt::format("lora{}", ++files), "table,tied", random_floats(random, {kRows, 2}),
                      random_floats(random, {2, kColumns}));
  }

  /// A packed delta from `base` to `base` with some rows changed.
  Path packed_step(const Path& base) {
    apply_delta(base, {rows({0, 2621, kRows - 1}, 7), wholes()}, folder / "next.pt2");
    make_delta(base, folder / "next.pt2", folder / "packed");
    return folder / "packed";
  }

  Random random{13};
  TemporaryFolder folder;
  Path archive = folder / "a.pt2";
  int files = 0;
};

struct DeltaChain {
  Path archive;
  DeltaPaths deltas;
};

/// A very small archive, and deltas that between them need every kind of kernel.
inline DeltaChain one_of_each_form(const TemporaryFolder& folder) {
  Random random(14);
  DeltaChain chain{folder / "a.pt2", {}};
  std::string storage = packed(std::vector<uint16_t>(40, 0x3f80));
  const auto save = [&](const Path& path) {
    write_archive(path, {{"w.weight", DType::bfloat16, Layout::row_major({8, 5}), 0}}, {storage});
  };
  save(chain.archive);
  storage[6] = 1;
  save(folder / "b.pt2");
  make_delta(chain.archive, folder / "b.pt2", folder / "packed");
  TestTensor whole = random_floats(random, {8, 5});
  whole.name = "w.weight";
  TestTensor row = random_floats(random, {1, 5});
  row.name = "w.weight.values";
  chain.deltas = {folder / "packed", write_tensors(folder / "whole", {whole}),
                  write_tensors(folder / "row", {{"w.weight.rows", DType::int64, {1}, packed<int64_t>({3})}, row}),
                  write_lora(folder / "lora", "w", random_floats(random, {8, 2}), random_floats(random, {2, 5}))};
  return chain;
}

}  // namespace pt2kit::test
