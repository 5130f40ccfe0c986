#pragma once

// Targets that exist only in memory, for testing the planners.

#include "lib/edit/storage_plan.h"
#include "lib/plan/plan.h"
#include "tests/support/files.h"

namespace pt2kit::test {

using Floats = std::vector<float>;

inline TestTensor floats_named(const std::string& name, const Floats& values) {
  return {.name = name, .dtype = DType::float32, .shape = {std::ssize(values)}, .data = packed(values)};
}

/// Adds a float32 vector to the last model, with no view.
inline Weight& add_placeholder(Target& target, const std::string& name, int64_t count) {
  if (target.models.empty()) target.models.push_back({.name = "model"});
  return target.models.back().weights.emplace_back(
      Weight{.name = name,
             .content = Weight::Content::placeholder,
             .meta = {DType::float32, Layout::row_major({count}), {"meta"}},
             .expected_device = {"meta"}});
}

inline Weight& add_weight(Target& target, const std::string& name, const Floats& values) {
  Weight& weight = add_placeholder(target, name, std::ssize(values));
  weight.content = Weight::Content::values;
  weight.meta.device = weight.expected_device = {};
  weight.views.push_back({target.storages.size(), DType::float32, weight.meta.layout});
  target.storages.push_back({memory_bytes(name, packed(values)), Storage::Extent::whole_entry});
  return weight;
}

/// Adds another name for the last weight.
inline void add_tied_name(Target& target, const std::string& name) {
  std::vector<Weight>& weights = target.models.back().weights;
  weights.emplace_back(Weight(weights.back())).name = name;
}

/// Runs the edits of the storage of a weight of the first model.
inline Floats planned_floats(const Plan& plan, size_t weight) {
  const size_t storage = plan.result().at({0, weight}).views.at(0).storage;
  const StoragePlan content(plan.result().storages[storage].bytes, plan.edits_by_storage()[storage]);
  Floats values(content.size() / sizeof(float));
  for (const StoragePlan::Tile& tile : content.tiles(1 << 20))
    content.produce(tile, std::as_writable_bytes(std::span(values)).data() + tile.offset);
  return values;
}

}  // namespace pt2kit::test
