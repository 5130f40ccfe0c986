#include "lib/extract/dtype_choice.h"

#include <algorithm>
#include <map>

#include "formats/checkpoint/model_config.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

struct Float32Modules {
  std::string_view model_type;
  std::string_view always;
  std::string_view for_float16;
};

constexpr auto kFloat32Modules = std::to_array<Float32Modules>({
#include "lib/extract/float32_modules.inc"
});

/// With no config, the model's type is unknown. These names from the table mean the same in any model.
constexpr std::string_view kKeptWithoutConfig = "e_score_correction_bias expert_bias moe_statics sinks dt_bias A_log";

void add_words(std::string_view words, std::vector<std::string>& list) {
  for (const std::string_view word : split(words, ' ')) {
    if (!word.empty()) list.emplace_back(word);
  }
}

/// A config holds the configs of its parts, such as a text model and a vision tower, and each part has a list of its
/// own.
void add_kept_parts(const Json& config, DType wanted, std::vector<std::string>& parts) {
  if (!config.is_object()) return;
  for (const Float32Modules& row : kFloat32Modules) {
    if (member_or_null(config, "model_type") != row.model_type) continue;
    add_words(row.always, parts);
    if (wanted == DType::float16) add_words(row.for_float16, parts);
  }
  for (const Json& member : config) add_kept_parts(member, wanted, parts);
}

bool is_known_type(const Json& config) {
  // A model with code of its own is not one of transformers' types.
  return member_or_null(config, "model_type").is_string() && !config.contains("auto_map");
}

}  // namespace

std::optional<DType> chosen_dtype(std::string name) {
  if (name.empty()) return std::nullopt;
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  const std::map<std::string_view, std::string_view> aliases{
      {"bf16", "bfloat16"}, {"fp16", "float16"}, {"half", "float16"},  {"fp32", "float32"},
      {"float", "float32"}, {"fp64", "float64"}, {"double", "float64"}};
  const auto dtype = find_dtype(&DTypeInfo::name, aliases.contains(name) ? aliases.at(name) : name);
  if (dtype && is_floating(*dtype)) return dtype;
  std::vector<std::string> known;
  for (const DTypeInfo& row : all_dtypes()) {
    if (is_floating(row.dtype)) known.emplace_back(row.name);
  }
  fail_usage("--dtype {} is not a floating dtype; expected one of {}", name, join(known, ", "));
}

DtypeChoice::DtypeChoice(const TensorSet& set, std::optional<DType> wanted) : wanted_(wanted) {
  if (!wanted || size_of(*wanted) >= size_of(DType::float32)) return;
  int64_t narrow = 0;
  int64_t wide = 0;
  for (const NamedTensor& item : set.tensors) {
    // A decoded weight is float32 only because that holds any product of a code and a scale.
    if (is_floating(item.tensor.dtype) && !item.quantized)
      (size_of(item.tensor.dtype) < 4 ? narrow : wide) += item.tensor.count();
  }
  is_narrow_already_ = narrow > wide;

  // transformers computes rotary frequencies in float32, and a router's bias is too fine for 16 bits in any model.
  kept_parts_ = {"inv_freq", "e_score_correction_bias"};
  const auto clues = set.clues.find("");
  const Json config = clues == set.clues.end() ? Json() : model_config_of(clues->second);
  add_kept_parts(config, *wanted, kept_parts_);
  if (!is_known_type(config)) add_words(kKeptWithoutConfig, kept_parts_);
}

bool DtypeChoice::stays_float32(const NamedTensor& item) const {
  if (size_of(item.tensor.dtype) < 4 || item.quantized) return false;
  return (is_narrow_already_ && item.tensor.dtype == DType::float32) ||
         std::ranges::any_of(kept_parts_,
                             [&](const std::string& part) { return item.name.find(part) != std::string::npos; });
}

DType DtypeChoice::dtype_for(const NamedTensor& item) {
  if (!wanted_ || !is_floating(item.tensor.dtype) || item.tensor.shape.empty()) return item.tensor.dtype;
  if (!stays_float32(item)) return *wanted_;
  kept_.push_back(item.name);
  return DType::float32;
}

void DtypeChoice::report_kept(ChangeReport& report) const {
  if (kept_.empty()) return;
  report.notes.push_back(
      fmt::format("kept in float32, as {}: {}",
                  is_narrow_already_ ? "the source keeps them among narrower tensors" : "transformers keeps them",
                  first_few(kept_)));
}

}  // namespace pt2kit
