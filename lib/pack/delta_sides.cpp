#include "lib/pack/delta_sides.h"

#include <algorithm>

#include "formats/checkpoint/components.h"
#include "lib/checks/judge.h"
#include "lib/delta/delta_plan.h"
#include "lib/delta/file_plan.h"
#include "lib/plan/planned_values.h"

namespace pt2kit {
namespace {

/// Whether two sets list the same names and shapes, as two checkpoints of one trainer do.
bool are_saved_alike(const TensorSet& a, const TensorSet& b) {
  const auto shapes = [](const TensorSet& set) {
    std::map<std::string_view, const Shape&> by_name;
    for (const NamedTensor& item : set.tensors) by_name.emplace(item.name, item.tensor.shape);
    return by_name;
  };
  return shapes(a) == shapes(b);
}

/// An archive's tensors without its constants, which a checkpoint lacks as a matter of course.
TensorSet without_constants(const Source& source) {
  TensorSet set = source.set;
  if (!source.archive) return set;
  std::set<std::pair<std::string_view, std::string_view>> constants;
  for (const Model& model : source.archive->models) {
    for (const Weight& weight : model.weights) {
      if (weight.in_constants()) constants.emplace(model.name, weight.name);
    }
  }
  std::erase_if(set.tensors,
                [&](const NamedTensor& item) { return constants.contains({item.model, item.bare_name()}); });
  return set;
}

std::vector<size_t> chosen_models(const Target& target, const std::string& model) {
  return target.select_models(target.is_checkpoint && target.models.size() == 1 ? "" : model);
}

}  // namespace

DeltaSides::DeltaSides(Operation& operation, const Source& before, const Source& after, const MakeDeltaOptions& options)
    : operation_(operation), options_(options) {
  if (!before.archive) {
    TensorSet set = before.set;
    drop_pickled_components(set);
    old_checkpoint_ = checkpoint_of(set, set.is_folder ? lead_of(operation, {set.name}) : Path());
  }
  if (options.like.empty()) {
    base_ = before.archive ? Target(*before.archive) : Target(old_checkpoint_);
  } else {
    plan_old_side(before, after);
  }
  base_.provenance = {};
  old_adapters_ = adapters_in(before.set);
  plan_new_side(before, after);
}

void DeltaSides::plan_old_side(const Source& before, const Source& after) {
  const Target& like = like_.emplace(open_model(operation_, locate(operation_, options_.like))).weights();
  old_plan_ = std::make_unique<Plan>(like, chosen_models(like, options_.model));
  // The rules for names speak of NEW. They serve OLD too only if it was saved in the same way.
  const NameRules& rules = options_.names;
  const bool is_renamed = !before.archive && are_saved_alike(before.set, after.set);
  const NameRules own{.only = rules.only, .exclude = rules.exclude, .ties = rules.ties};
  old_weights_ = plan_base(operation_, *old_plan_, after.archive ? before.set : without_constants(before),
                           is_renamed ? rules : own);
  base_ = PlannedValues(*old_plan_, PlannedValues::Tallies::counted).as_target();
  // NEW's config is compared with OLD's, since the delta carries the change between those two.
  for (Model& model : base_.models) {
    const auto clues = before.set.clues.find(model.is_main ? "" : model.name);
    if (clues != before.set.clues.end() && base_.is_checkpoint && before.set.is_folder)
      model.clues.model_config = clues->second.model_config;
  }
}

void DeltaSides::plan_new_side(const Source& before, const Source& after) {
  new_plan_ = std::make_unique<Plan>(base_, chosen_models(base_, options_.model));
  new_plan_->is_named_by_caller = true;
  if (before.set.is_folder) new_plan_->list_folder = [this] { return target_folder_at(operation_, old_checkpoint_); };
  new_plan_->report.warnings = before.set.warnings;
  const DeltaOptions options{.names = options_.names};
  DeltaPlanner planner(operation_, *new_plan_, options);
  planner.on_unused = OnUnused::refuse_all;
  planner.quantizer().set_earlier_floats(old_weights_.floats);

  const std::vector<WeightId> lacking = planner.add_whole(after.set);
  const std::set<WeightId> old_lacks(old_weights_.left_out.begin(), old_weights_.left_out.end());
  const auto one_sided = [&](WeightId id, std::string_view what) {
    planner.faults().add("{}: it was {}", planner.target().label_of(id), what);
    planner.faults().advise("--only and --exclude choose the tensors, and --rename changes the new side's names.");
  };
  for (const WeightId id : lacking) {
    if (!old_lacks.contains(id) && !planner.target().at(id).is_missing()) one_sided(id, "removed");
  }
  for (const Change& change : new_plan_->changes) {
    if (old_lacks.contains(change.id)) one_sided(change.id, "added");
  }
  if (planner.faults().empty() && new_plan_->changes.empty())
    planner.faults().add("no tensor has values on both sides");
  planner.finish(fmt::format("a delta cannot carry the change from {} to {}", before.set.name, after.set.name));
}

Metadata DeltaSides::adapter_records() const {
  const MergedAdapters& result = new_plan_->provenance.adapters;
  // If only OLD has a record, NEW may have been trained on from it, and nothing says that the adapter is gone.
  if (result.empty()) return {};
  return {{kAdaptersKey, dump_json(result.json())}, {kBaseAdaptersKey, dump_json(old_adapters_.json())}};
}

Packing DeltaSides::packing() const {
  // A bare name also fits an archive that holds just one of the models.
  std::multiset<std::string_view> names;
  for (const WeightId id : base_.tensor_ids(new_plan_->models)) names.insert(base_.at(id).name);
  std::vector<WeightId> ids = weights_to_pack(*new_plan_);
  std::erase_if(ids, [&](WeightId id) { return std::ranges::count(new_plan_->models, id.model) == 0; });
  Packing packing = packing_of(*new_plan_, ids, [&](WeightId id) {
    return base_.is_checkpoint || names.count(base_.at(id).name) > 1 ? base_.label_of(id) : base_.at(id).name;
  });
  for (const auto& [name, file] : new_plan_->files) packing.files.push_back(file);
  return packing;
}

ChangeReport DeltaSides::conclude() {
  // A delta may well mend NaNs that the old side has.
  ValueRules old_rules = operation_.rules();
  old_rules.allow_nan = true;
  if (old_plan_) judge(*old_plan_, old_rules);
  judge(*new_plan_, operation_.rules());
  return std::move(new_plan_->report);
}

}  // namespace pt2kit
