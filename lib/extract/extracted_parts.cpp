#include "lib/extract/extracted_parts.h"

#include "formats/io/json.h"
#include "formats/support/text.h"
#include "formats/torch/subclass.h"
#include "lib/logical/find_quantized.h"

namespace pt2kit {

ExtractedParts::ExtractedParts(const TensorSet& set) : set_(set) {
  for (const auto& weight : find_quantized(set)) {
    for (const QuantizedPart& part : weight->parts) {
      if (!part.window) weights_.emplace(part.name, weight);
    }
  }
}

bool ExtractedParts::is_selected(const NamedTensor& item, const NameRules& rules) const {
  const auto matches = [&](const std::vector<std::string>& globs) {
    return matches_weight(globs, item.model, item.bare_name()) ||
           (has(item.name) && matches_weight(globs, item.model, weights_.at(item.name)->name));
  };
  return (rules.only.empty() || matches(rules.only)) && !matches(rules.exclude);
}

std::string ExtractedParts::rename(const std::string& name, const NameMatcher& matcher) const {
  std::string renamed = matcher.rename(name);
  if (renamed != name || !has(name)) return renamed;
  const std::string whole = label_in_set(*weights_.at(name));
  const std::string attributes = torchao_part_name(whole, "");
  if (name.starts_with(attributes)) return torchao_part_name(matcher.rename(whole), name.substr(attributes.size()));
  return name.starts_with(whole) ? matcher.rename(whole) + name.substr(whole.size()) : name;
}

TensorSet ExtractedParts::with_float_names() const {
  TensorSet names{set_.name, {}};
  for (const NamedTensor& item : set_.tensors) names.tensors.push_back({.name = item.name, .model = item.model});
  for (const auto& [part, weight] : weights_)
    names.tensors.push_back({.name = label_in_set(*weight), .model = weight->model});
  return names;
}

Metadata ExtractedParts::descriptions(const std::vector<OutputTensor>& tensors, const NameMatcher& matcher) const {
  Metadata subclasses;
  Metadata plain;
  for (const OutputTensor& tensor : tensors) {
    const QuantizedWeight* weight = has(tensor.source_name) ? weights_.at(tensor.source_name).get() : nullptr;
    const auto clues = weight != nullptr ? set_.clues.find(weight->model) : set_.clues.end();
    if (clues != set_.clues.end() && clues->second.subclasses.contains(weight->name)) {
      subclasses.emplace(matcher.rename(label_in_set(*weight)), clues->second.subclasses.at(weight->name));
    } else if (!set_.clues.empty()) {
      plain.emplace(tensor.name, R"({"_type": "Tensor"})");
    }
  }
  if (subclasses.empty()) return {};
  // torchao reads a file only if it describes and lists every tensor.
  subclasses.merge(plain);
  Json names = Json::array();
  for (const auto& [name, description] : subclasses) names.push_back(name);
  subclasses["tensor_names"] = dump_json(names);
  return subclasses;
}

}  // namespace pt2kit
