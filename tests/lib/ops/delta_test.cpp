#include <set>

#include "pt2kit/apply_delta.h"
#include "pt2kit/make_delta.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

TEST_CASE("applying make_delta(A, B) to A gives B, across dtypes, layouts and densities") {
  Random random(5);
  const TemporaryFolder folder;
  DeltaOptions options;
  options.allow_nan = true;
  std::set<std::string> forms;
  int round = 0;
  for (const DTypeInfo& type : all_dtypes()) {
    if (type.schema_code == kNoSchemaCode) continue;  // An archive cannot hold this dtype.
    for (const double density : {0.0, 0.003, 0.2, 1.0}) {
      INFO(type.name, " at ", density);
      const Shape shape =
          ++round % 13 == 0 ? Shape{701, 401} : Shape{pick(random, 1, 90), pick(random, 1, 9), pick(random, 1, 9)};
      const Layout layout = random_layout(random, shape);
      const std::string before = random_bytes(random, bytes_of(layout.extent(), type.dtype));
      const std::string after = changed_storage(random, before, type.dtype, layout, density);
      const std::string expected = gather(after, type.dtype, layout);
      write_archive(folder / "a.pt2", {{"w", type.dtype, layout, 0}, {"tied", type.dtype, layout, 0}}, {before});
      write_archive(folder / "b.pt2", {{"w", type.dtype, layout, 0}, {"tied", type.dtype, layout, 0}}, {after});
      forms.insert(make_delta(folder / "a.pt2", folder / "b.pt2", folder / "delta", {{.allow_nan = true}})
                       .delta.tensors.at(0)
                       .form);
      apply_delta(folder / "a.pt2", {folder / "delta"}, folder / "out.pt2", options);
      CHECK(bool(read_file(folder / "out.pt2") == read_file(folder / "b.pt2")));
      apply_delta_in_place(folder / "a.pt2", {folder / "delta", folder / "delta"}, options);
      CHECK(bool(read_file(folder / "a.pt2") == read_file(folder / "b.pt2")));

      // The same delta fits the same values in another layout, and with the tie undone.
      const std::string plain = gather(before, type.dtype, layout);
      write_archive(folder / "c.pt2",
                    {{"w", type.dtype, Layout::row_major(shape), 0}, {"tied", type.dtype, Layout::row_major(shape), 1}},
                    {plain, plain});
      apply_delta_in_place(folder / "c.pt2", {folder / "delta"}, options);
      for (const char* name : {"w", "tied"}) CHECK(bool(values_in(folder / "c.pt2", name) == expected));
    }
  }
  CHECK(forms == std::set<std::string>{"unchanged", "sparse", "rows", "dense"});
}

TEST_CASE("a chain of rows and elements on overlapping views equals writing them one by one") {
  Random random(6);
  const TemporaryFolder folder;
  for (int round = 0; round < 40; ++round) {
    const std::vector<Layout> views = {random_layout(random, {6, 5}), random_layout(random, {4, 7})};
    std::string storage = random_bytes(random, 400);
    write_archive(folder / "a.pt2", {{"0", DType::int16, views[0], 0}, {"1", DType::int16, views[1], 0}}, {storage});
    DeltaPaths deltas;
    for (int step = 0; step < 4; ++step) {
      const size_t view = random() % 2;
      const bool by_rows = random() % 2 == 0;
      const int64_t run = by_rows ? views[view].shape[1] : 1;
      const std::vector<int64_t> ids = {pick(random, 2, 3), pick(random, 0, 1)};
      const std::string values = random_bytes(random, bytes_of(2 * run, DType::int16));
      for (int64_t i = 0; i < 2 * run; ++i) {
        const int64_t offset =
            offsets_of(views[view])[static_cast<size_t>(ids[static_cast<size_t>(i / run)] * run + i % run)];
        storage.replace(bytes_of(offset, DType::int16), 2, values, bytes_of(i, DType::int16), 2);
      }
      deltas.push_back(
          write_tensors(folder / std::to_string(step),
                        {{fmt::format("{}.{}", view, by_rows ? "rows" : "indices"), DType::int64, {2}, packed(ids)},
                         {fmt::format("{}.values", view), DType::int16, by_rows ? Shape{2, run} : Shape{2}, values}}));
    }
    apply_delta(folder / "a.pt2", deltas, folder / "a.pt2");
    for (size_t view = 0; view < 2; ++view)
      CHECK(bool(values_in(folder / "a.pt2", std::to_string(view)) == gather(storage, DType::int16, views[view])));
  }
}

}  // namespace
}  // namespace pt2kit::test
