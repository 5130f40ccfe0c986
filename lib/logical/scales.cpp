#include "lib/logical/scales.h"

#include <algorithm>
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

/// The tensor that a name refers to. The name of some rows or elements refers to the whole tensor.
std::string_view subject_of(std::string_view name) {
  return leaf_name(name) == "values" && !parent_module(name).empty() ? parent_module(name) : name;
}

}  // namespace

bool cast_needs_scale(DType from, DType to) {
  return from != to && from != DType::boolean && to != DType::boolean && (is_narrow(from) || is_narrow(to));
}

bool could_scale(DType dtype, const Shape& shape, const Shape& scaled) {
  const int64_t count = element_count(shape);
  const int64_t whole = element_count(scaled);
  if ((!is_floating(dtype) && !is_narrow(dtype)) || count == 0 || count >= whole) return false;
  return whole % count == 0 || std::ranges::equal(shape, scaled, std::less_equal<>());
}

const ScaleFinder::Index& ScaleFinder::index() const {
  if (index_) return *index_;
  Index built;
  for (const NamedTensor& item : set_.unmapped ? *set_.unmapped : set_.tensors) {
    const std::string_view name = subject_of(item.name);
    built.by_name.emplace(item.name, &item);
    built.by_name.emplace(name, &item);
    if (leaf_name(name) != "weight" && !name.ends_with("bias")) built.by_module[parent_module(name)].push_back(&item);
  }
  for (auto& [module, items] : built.by_module)
    std::ranges::stable_sort(items, {}, [](const NamedTensor* item) { return item->tensor.count(); });
  for (const NamedTensor* item : taken_) {
    if (item->stored_as.empty()) built.taken.insert(item->name);
    built.taken.insert(item->stored_as.begin(), item->stored_as.end());
  }
  return index_.emplace(std::move(built));
}

std::vector<const NamedTensor*> ScaleFinder::parts_of(const NamedTensor& item) const {
  if (item.stored_as.empty()) return {&item};
  std::vector<const NamedTensor*> parts;
  for (const std::string& name : item.stored_as) parts.push_back(index().by_name.at(name));
  return parts;
}

std::string ScaleFinder::named_scale_of(const NamedTensor& item) const {
  for (const NamedTensor* part : parts_of(item)) {
    for (const std::string& name : scale_names(std::string(subject_of(part->name)))) {
      if (const auto found = index().by_name.find(name); found != index().by_name.end()) return found->second->name;
    }
  }
  return {};
}

std::string ScaleFinder::neighbour_of(const NamedTensor& item, bool is_taken) const {
  for (const NamedTensor* part : parts_of(item)) {
    const std::string_view name = subject_of(part->name);
    for (const std::string_view module : {name, parent_module(name)}) {
      const auto neighbours = index().by_module.find(module);
      if (neighbours == index().by_module.end()) continue;
      for (const NamedTensor* other : neighbours->second) {
        if (other->tensor.count() >= part->tensor.count()) break;
        if (could_scale(other->tensor.dtype, other->tensor.shape, part->tensor.shape) &&
            index().taken.contains(other->name) == is_taken)
          return other->name;
      }
    }
  }
  return {};
}

std::string ScaleFinder::scale_of(const NamedTensor& item) const {
  const std::string named = named_scale_of(item);
  return named.empty() ? neighbour_of(item, false) : named;
}

std::string ScaleFinder::dropped_scale_of(const NamedTensor& item) const {
  if (const std::string named = named_scale_of(item); !named.empty()) return index().taken.contains(named) ? "" : named;
  const std::string left = neighbour_of(item, false);
  return left.empty() || !neighbour_of(item, true).empty() ? "" : left;
}

}  // namespace pt2kit
