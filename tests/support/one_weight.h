#pragma once

#include <numeric>
#include <set>

#include "tests/support/workbench.h"

namespace pt2kit::test {

inline const DeltaOptions kAnyValues{kAnyBits};

/// An archive of one weight, "w.weight", and deltas for it.
struct OneWeight {
  OneWeight(DType type, Layout where, const std::string& storage) : dtype(type), layout(std::move(where)) {
    save(archive, storage);
  }

  void save(const Path& path, const std::string& storage) const {
    write_archive(path, {{"w.weight", dtype, layout, 0}}, {storage});
  }
  Path next_path() { return folder / std::to_string(++files); }

  Path packed_to(const std::string& storage, const Path& base) {
    save(folder / "goal.pt2", storage);
    Path delta = next_path();
    make_delta(base, folder / "goal.pt2", delta, {kAnyBits});
    return delta;
  }

  Path random_packed(Random& random, const Path& base) {
    const std::string storage = archive_at(base).storages.at(0).bytes->read_all(UINT64_MAX);
    const double density = std::array{0.0, 0.002, 0.03, 0.2, 0.45, 1.0}[random() % 6];
    return packed_to(changed_storage(random, storage, dtype, layout, density), base);
  }

  /// Through a state dict of an archive, since safetensors lacks some dtypes.
  Path tensors(const std::vector<TestTensor>& given) {
    std::vector<TestWeight> weights;
    std::vector<std::string> storages;
    for (const TestTensor& tensor : given) {
      weights.push_back({tensor.name, tensor.dtype, Layout::row_major(tensor.shape), storages.size()});
      storages.push_back(tensor.data);
    }
    Path delta = next_path();
    write_archive(delta, weights, storages);
    return delta;
  }

  Path random_scatter(Random& random, bool by_rows) {
    const int64_t run = by_rows ? layout.shape[1] : 1;
    std::vector<int64_t> ids(static_cast<size_t>(layout.count() / run));
    std::iota(ids.begin(), ids.end(), 0);
    std::shuffle(ids.begin(), ids.end(), random);
    ids.resize(static_cast<size_t>(pick(random, 1, std::min<int64_t>(std::ssize(ids), 300))));
    const int64_t count = std::ssize(ids);
    if (by_rows) named_rows.insert(ids.begin(), ids.end());
    row_deltas += by_rows ? 1 : 0;
    return tensors({{by_rows ? "w.weight.rows" : "w.weight.indices", DType::int64, {count}, packed(ids)},
                    {"w.weight.values", dtype, by_rows ? Shape{count, run} : Shape{count},
                     random_bytes(random, bytes_of(count * run, dtype))}});
  }

  Path random_delta(Random& random, const Path& base) {
    const int64_t form = pick(random, 0, 6);
    if (form < 2) return random_scatter(random, form == 0);
    if (form == 2)
      return tensors({{"w.weight", dtype, layout.shape, random_bytes(random, bytes_of(layout.count(), dtype))}});
    if (form > 4 || !is_floating(dtype) || dtype == DType::float64) return random_packed(random, base);
    const int64_t rank = pick(random, 1, 5);
    return write_lora(next_path(), "w", random_floats(random, {layout.shape[0], rank}),
                      random_floats(random, {rank, layout.shape[1]}));
  }

  DType dtype;
  Layout layout;
  TemporaryFolder folder;
  Path archive = folder / "a.pt2";
  int files = 0;
  size_t row_deltas = 0;
  std::set<int64_t> named_rows;
};

}  // namespace pt2kit::test
