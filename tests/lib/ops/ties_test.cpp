#include "pt2kit/apply_delta.h"
#include "pt2kit/diff.h"
#include "pt2kit/verify.h"
#include "tests/support/check.h"
#include "tests/support/targets.h"

namespace pt2kit::test {
namespace {

struct TiedPair {
  TiedPair() {
    const Layout layout = Layout::row_major({1, 2});
    write_archive(archive, {{"a.weight", DType::float32, layout, 0}, {"b.weight", DType::float32, layout, 0}},
                  {packed<float>({1, 2})});
    write_file(folder / "adapter_config.json", R"({"peft_type": "LORA", "r": 1, "lora_alpha": 1})");
  }

  static TestTensor row(const std::string& name, const Floats& values) {
    return {name, DType::float32, {1, std::ssize(values)}, packed(values)};
  }

  /// Adds [3, 4] to one name, and this product to the other.
  void merge(float b, const Floats& a) const {
    apply_delta(archive,
                {write_tensors(folder / "adapter_model.safetensors",
                               {row("a.lora_B.weight", {1}), row("a.lora_A.weight", {3, 4}),
                                row("b.lora_B.weight", {b}), row("b.lora_A.weight", a)})},
                archive);
  }

  TemporaryFolder folder;
  Path archive = folder / "a.pt2";
};

TEST_CASE_FIXTURE(TiedPair, "equal products on both names of a tie are added once") {
  SUBCASE("from equal factors") { merge(1, {3, 4}); }
  SUBCASE("from others") { merge(2, {1.5, 2}); }
  CHECK(values_in(archive, "b.weight") == packed<float>({4, 6}));
}

TEST_CASE_FIXTURE(TiedPair, "products that differ in either factor are refused") {
  CHECK_FAILS(merge(2, {3, 4}), "different values");
  CHECK_FAILS(merge(1, {3, 5}), "different values");
}

TEST_CASE_FIXTURE(TiedPair, "a checkpoint that stores a tie once equals the archive") {
  const Path once = write_tensors(folder / "once", {row("b.weight", {1, 2})});
  CHECK(diff(archive, once).equal_tensors == 2);
  CHECK(diff(once, archive).equal_tensors == 2);
}

TEST_CASE_FIXTURE(TiedPair, "a NaN is a fault under each of its names") {
  apply_delta(archive, {write_tensors(folder / "nan", {row("a.weight", {1, NAN})})}, archive, {{.allow_nan = true}});
  const VerifyReport report = verify(archive);
  CHECK_FALSE(report.passed());
  CHECK(std::ranges::count(report.findings, "it holds 1 NaN", &Finding::problem) == 2);
}

}  // namespace
}  // namespace pt2kit::test
