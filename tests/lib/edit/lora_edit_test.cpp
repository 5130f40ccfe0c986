#include "lib/edit/lora_edit.h"
#include "tests/support/check.h"
#include "tests/support/targets.h"

namespace pt2kit::test {
namespace {

/// Merges B @ A = [[3, 4], [6, 8]] into ones, with more keys in the adapter's config.
Floats merged_with(const std::string& settings, Range range = {0, 4}) {
  const TemporaryFolder folder;
  write_lora(folder / "", "base_model.model.layer", {"", DType::float32, {2, 1}, packed<float>({1, 2})},
             {"", DType::float32, {1, 2}, packed<float>({3, 4})});
  write_file(folder / "adapter_config.json", R"({"peft_type": "LORA", "r": 1, "lora_alpha": 2)" + settings + "}");
  InputFiles files;
  const LoraAdapter adapter = read_lora(folder / "", {files});
  REQUIRE(adapter.pairs.at(0).name == "layer.weight");
  Floats values(static_cast<size_t>(range.count), 1);
  EditTally tally;
  LoraEdit(adapter.pairs[0], adapter.fan_in_fan_out, DType::float32, {2, 2})
      .apply(range, std::as_writable_bytes(std::span(values)).data(), tally);
  return values;
}

TEST_CASE("a LoRA adds its scaled product, to any range") {
  CHECK(merged_with("") == Floats{7, 9, 13, 17});
  CHECK(merged_with("", {1, 2}) == Floats{9, 13});
  CHECK(merged_with(R"(, "fan_in_fan_out": true)") == Floats{7, 13, 9, 17});
  CHECK(merged_with(R"(, "alpha_pattern": {"ayer": 5, "l.*r": -1})") == Floats{-2, -3, -5, -7});
}

TEST_CASE("a LoRA that is not a plain sum is refused") {
  CHECK_FAILS_AS(merged_with(R"(, "use_dora": true)"), refused, "use_dora");
  CHECK_FAILS_AS(merged_with(R"(, "init_lora_weights": "pissa_niter_4")"), refused, "init_lora_weights");
  CHECK_FAILS(merged_with(R"(, "rank_pattern": {"layer": 2})"), "rank 2");
}

}  // namespace
}  // namespace pt2kit::test
