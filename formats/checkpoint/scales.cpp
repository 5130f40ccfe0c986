#include "formats/checkpoint/scales.h"

#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// The names under which the common quantizers keep a tensor's scale.
std::vector<std::string> scale_names(const std::string& name) {
  std::vector<std::string> names;
  for (const char* suffix : {"_scale", "_scales", "_scale_inv", "_scale_2", ".scale", "._scale", ".absmax"})
    names.push_back(name + suffix);
  const std::string module = name.substr(0, name.size() - leaf_name(name).size());
  if (!leaf_name(name).ends_with("weight")) return names;
  for (const char* leaf : {"scale", "scales", "_scale", "scale_inv", "scale_weight", "weight_scale", "w_scale", "SCB"})
    names.push_back(module + leaf);
  return names;
}

}  // namespace

NameSet names_in(const TensorSet& set) {
  NameSet names;
  for (const NamedTensor& item : set.tensors) names.insert(item.name);
  return names;
}

std::string find_scale(const std::string& name, const NameSet& names) {
  for (const std::string& scale : scale_names(name)) {
    if (scale != name && names.contains(scale)) return scale;
  }
  return {};
}

void note_scales(TensorSet& set) {
  const NameSet names = names_in(set);
  for (NamedTensor& item : set.tensors) item.scale = find_scale(item.name, names);
}

bool cast_needs_scale(DType from, DType to) {
  const auto may_be_scaled = [](DType dtype) { return size_of(dtype) == 1 && dtype != DType::boolean; };
  return from != to && (may_be_scaled(from) || may_be_scaled(to));
}

}  // namespace pt2kit
