#include "pt2kit/apply_delta.h"
#include "pt2kit/diff.h"
#include "pt2kit/lent_tensors.h"
#include "pt2kit/resident_model.h"
#include "tests/support/targets.h"
#include "tests/support/workbench.h"

namespace pt2kit::test {
namespace {

TEST_CASE("a packed delta of any dtype, layout and density runs backwards") {
  Random random(42);
  const TemporaryFolder folder;
  for (const DTypeInfo& type : all_dtypes()) {
    if (type.schema_code == kNoSchemaCode) continue;  // An archive cannot hold this dtype.
    for (const double density : {0.02, 0.9}) {
      INFO(type.name, " at ", density);
      const Layout layout = random_layout(random, {pick(random, 1, 40), pick(random, 1, 30)});
      const std::string before = random_values(random, type.dtype, layout.extent());
      write_archive(folder / "a.pt2", {{"w", type.dtype, layout, 0}}, {before});
      write_archive(folder / "b.pt2", {{"w", type.dtype, layout, 0}},
                    {changed_storage(random, before, type.dtype, layout, density)});
      make_delta(folder / "a.pt2", folder / "b.pt2", folder / "step", {{.allow_nan = true}});
      apply_delta_in_place(folder / "b.pt2", {folder / "step"}, {.reverse = true});
      CHECK(bool(values_in(folder / "b.pt2", "w") == gather(before, type.dtype, layout)));
    }
  }
}

TEST_CASE_FIXTURE(Workbench, "an undo brings back the very file, after a chain of every form") {
  const DeltaPaths chain{packed_step(archive), lora(), rows({5, 4000}, 2), wholes()};
  // The first adapter adds the entry that records it.
  apply_delta_in_place(archive, {chain[1]}, {.save_undo = folder / "undo"});
  apply_delta_in_place(archive, {folder / "undo"});
  const std::string before = read_file(archive);
  apply_delta_in_place(archive, chain, {.save_undo = folder / "undo"});
  CHECK(bool(read_file(archive) != before));
  apply_delta_in_place(archive, {folder / "undo"});
  CHECK(bool(read_file(archive) == before));
}

TEST_CASE("lent tensors are a source and a delta, staged or not") {
  const Floats first{1, 2, 3, 4, 5, 6};
  const std::vector<double> second{6, 5, 4, 3, 2, 1};
  const LentTensors old_side({{.name = "w", .dtype = "float32", .shape = {2, 3}, .data = first.data()}});
  Path ended;
  for (const bool no_staging : {false, true}) {
    const LentTensors turned(
        {{.name = "w", .dtype = "float64", .shape = {2, 3}, .data = second.data(), .strides = {1, 2}}});
    ResidentModel model(old_side.path());
    const std::string_view live(static_cast<const char*>(model.tensor("w").data.get()), 24);
    PreparedDelta delta = model.prepare({turned.path()}, {.no_staging = no_staging});
    CHECK(live == packed(first));
    model.commit(delta);
    CHECK(live == packed<float>({6, 4, 2, 5, 3, 1}));
    ended = turned.path();
  }
  CHECK_FAILS_AS(diff(old_side.path(), ended), not_found, "state dict");
}

}  // namespace
}  // namespace pt2kit::test
