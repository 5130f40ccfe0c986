#include "formats/transformers/model_class.h"

#include <algorithm>
#include <map>

#include "formats/support/text.h"
#include "formats/transformers/tables.h"

namespace pt2kit {
namespace {

/// Old checkpoints store these buffers, and every class now computes them.
bool is_computed_buffer(const std::string& name, const Shape& shape) {
  const std::string_view leaf = leaf_name(name);
  const std::string_view module = leaf_name(parent_module(name));
  const bool is_causal_mask = leaf == "masked_bias" || (leaf == "bias" && shape.size() == 4);
  return leaf == "position_ids" || (leaf == "inv_freq" && module.ends_with("rotary_emb")) ||
         (is_causal_mask && is_word_of("attn attention crossattention", module));
}

}  // namespace

ModelClass::ModelClass(const Json& config) : is_transformers_(!model_type_of(config).empty()) {
  const ClassRecord record(model_type_of(config), class_name_of(config));
  is_known_ = record.is_known_type;
  has_transposed_experts_ = record.details.contains("transposed");
  for (const Json& pattern : member_or_null(record.details, "ignored"))
    ignored_.emplace_back(to_text(pattern), fail_invalid);
  std::map<std::string, std::vector<std::string>> by_saved_name;
  for (const Json& tie : member_or_null(record.details, "ties"))
    by_saved_name[to_text(tie[1])].push_back(to_text(tie[0]));
  for (auto& [saved, names] : by_saved_name) {
    names.insert(names.begin(), saved);
    ties_.push_back(std::move(names));
    // A checkpoint of the base model has the same names without their prefix.
    std::vector<std::string> bare = ties_.back();
    for (std::string& name : bare) name.erase(0, name.starts_with(record.prefix + ".") ? record.prefix.size() + 1 : 0);
    if (bare != ties_.back()) ties_.push_back(std::move(bare));
  }
}

bool ModelClass::ignores(const std::string& name, const Shape& shape) const {
  return (is_transformers_ && is_computed_buffer(name, shape)) ||
         std::ranges::any_of(ignored_, [&](const Pattern& pattern) { return pattern.occurs_in(name); });
}

}  // namespace pt2kit
