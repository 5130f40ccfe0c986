#include "formats/target/target.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {

std::string Target::label_of(WeightId id) const {
  return models.size() > 1 && !models[id.model].is_main ? models[id.model].name + ":" + at(id).name : at(id).name;
}

bool Target::holds_nothing_of(WeightId id) const {
  if (at(id).views.empty()) return false;
  const std::optional<std::vector<Box>>& slices = storages[at(id).views[0].storage].slices;
  return slices && slices->empty();
}

std::vector<Range> Target::held_ranges(WeightId id) const {
  const StorageView& view = at(id).views.at(0);
  const Range all{0, view.layout.count()};
  const std::optional<std::vector<Box>>& slices = storages[view.storage].slices;
  if (!slices) return {all};
  std::vector<Range> runs;
  for (const Box& box : *slices) std::ranges::copy(box.runs_in(all), std::back_inserter(runs));
  return joined(std::move(runs));
}

std::vector<size_t> Target::select_models(const std::string& model_name) const {
  std::vector<size_t> selected;
  std::vector<std::string> names;
  for (size_t i = 0; i < models.size(); ++i) {
    if (model_name.empty() || models[i].name == model_name) selected.push_back(i);
    names.push_back(models[i].name);
  }
  if (selected.empty())
    fail_not_found("{} has no model '{}'; --model takes one of: {}", name, model_name, printable(join(names, ", ")));
  return selected;
}

std::vector<WeightId> Target::tensor_ids(const std::vector<size_t>& among) const {
  std::vector<WeightId> ids;
  for (const size_t model : among) {
    for (size_t i = 0; i < models[model].weights.size(); ++i) {
      if (models[model].weights[i].is_tensor()) ids.push_back({model, i});
    }
  }
  return ids;
}

bool Target::has_compiled_code(const std::vector<size_t>& among) const {
  return std::ranges::any_of(among, [&](size_t model) { return models[model].compiled.has_value(); });
}

TensorSet Target::tensors(const std::string& model_name) const {
  const std::vector<size_t> selected = select_models(model_name);
  std::unordered_map<std::string_view, size_t> holders;
  for (const size_t model : selected) {
    for (const Weight& weight : models[model].weights) ++holders[weight.name];
  }
  TensorSet set{name, {}};
  for (const size_t index : selected) {
    const Model& model = models[index];
    (set.clues[model.name] = model.clues).program = model.program;
    for (const Weight& weight : model.weights) {
      if (!weight.is_tensor()) continue;
      NamedTensor& item = set.tensors.emplace_back();
      item.model = model.name;
      const bool is_labelled = is_checkpoint ? !model.is_main && selected.size() > 1 : holders[weight.name] > 1;
      item.name = is_labelled ? model.name + ":" + weight.name : weight.name;
      item.tensor = weight.views.empty() ? Tensor{weight.meta.dtype, weight.meta.layout.shape, {}}
                                         : values_of(weight.views.front());
      item.unreadable = weight.is_missing() ? std::string(kNoValues) : weight.meta.opaque;
      item.raw = weight.raw;
      item.unknown_dtype = weight.meta.unknown_dtype;
    }
  }

  return set;
}

}  // namespace pt2kit
