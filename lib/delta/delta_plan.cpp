#include "lib/delta/delta_plan.h"

#include <algorithm>
#include <array>

#include "formats/checkpoint/xor_delta.h"
#include "lib/delta/adapter_record.h"
#include "lib/delta/file_plan.h"
#include "lib/delta/lineage.h"
#include "lib/delta/xor_packing.h"

namespace pt2kit {

DeltaPlanner::DeltaPlanner(Operation& operation, Plan& plan, const DeltaOptions& options, Purpose purpose)
    : on_unused(options.ignore_unknown ? OnUnused::ignore : OnUnused::refuse_and_offer_flag),
      operation_(operation),
      plan_(plan),
      options_(options),
      planner_(operation, plan, options.names, purpose),
      matcher_(planner_.matcher()),
      target_(matcher_.logical().target()),
      pass_(planner_.first_pass()) {
  plan.max_change = options.max_change;
}

void DeltaPlanner::add(DeltaFile delta, bool is_last) {
  if (options_.reverse) delta.reverse();
  if (is_xor_delta(delta.set)) {
    // This check names a skipped version more clearly than a failed checksum would.
    check_version_follows(delta, plan_);
    pack_xor_delta(delta, plan_, matcher_.names(), options_.reverse, operation_.job());
  }
  plan_files(operation_, delta, matcher_.names(), plan_, faults());
  const MatchedSource& source = matcher_.match(std::move(delta));
  const bool is_named_by_user = is_last && !options_.version.empty();
  report_unused(source);

  if (is_merged_already(plan_, matcher_, source, faults())) {
    if (is_named_by_user) record_version(plan_, options_.version);
    return;
  }
  check_version_follows(source.file, plan_);
  check_base_is_known(plan_, matcher_, source, faults());
  add_changes(source);
  plan_.takes_whole_model |= !source.file.packed && covers_whole_model(matcher_, source);
  record_adapters(plan_, matcher_, std::array{&source});
  if (is_named_by_user) {
    record_version(plan_, options_.version);
  } else {
    record_delta_version(plan_, matcher_, source);
  }
}

std::vector<WeightId> DeltaPlanner::add_whole(TensorSet set, bool is_from_channel) {
  std::erase_if(set.tensors, [](const NamedTensor& item) { return item.unreadable == kNoValues; });
  set.metadata.erase(kBaseVersionKey);
  add({.set = std::move(set), .is_from_channel = is_from_channel});
  std::vector<WeightId> lacking = matcher_.left_out(std::span(matcher_.sources()).last(1), Matcher::Given::in_full);
  // A component stays as it is if the source has nothing of it, as a file does.
  std::set<size_t> given;
  for (const auto& [id, match] : matcher_.sources().back()->matches) given.insert(id.model);
  std::erase_if(lacking, [&](WeightId id) {
    return !matcher_.is_selected(id) ||
           (!is_from_channel && target_.is_component(id.model) && !given.contains(id.model));
  });
  return lacking;
}

void DeltaPlanner::add_changes(const MatchedSource& source) {
  const size_t first = plan_.changes.size();
  for (const auto& [id, match] : source.matches) {
    if (match.item->form == Form::packed && match.item->optional && target_.at(id).views.empty()) continue;
    bool can_change = !match.quantized.empty() || has_values(id, source);
    for (const QuantizedIndex::Entry* entry : match.quantized)
      can_change &= std::ranges::all_of(entry->parts, [&](WeightId part) { return has_values(part, source); });
    if (can_change) planner_.add(source, match, pass_);
    if (!faults().empty() && match.quantized.empty() && match.item->form == Form::whole &&
        match.item->shape != target_.at(id).meta.layout.shape)
      faults().advise(
          "No delta changes a shape. For a model that has grown, as by new tokens, serve its own folder, or publish "
          "it with --snapshot and load it again.");
  }
  for (Change& change : std::span(plan_.changes).subspan(first))
    change.is_base_vouched_for = does_version_show_base(source.file, plan_);
  quantizer().follow_copies(first);
  ++pass_;

  // A packed delta may list nothing, and two versions of a channel may differ only in tensors that were not loaded.
  const bool may_match_nothing = source.file.packed && (source.items.empty() || source.file.is_from_channel);
  if (source.matches.empty() && faults().empty() && !may_match_nothing)
    faults().add("no name in {} matches a tensor of the {}", source.file.set.name, target_.noun());
  if (!faults().empty()) suggest_flags(source);
}

// A delta changes values, and cannot give a weight its first ones.
bool DeltaPlanner::has_values(WeightId id, const MatchedSource& source) {
  const Weight& weight = target_.at(id);
  const auto other =
      std::ranges::find_if(weight.views, [&](const StorageView& view) { return view.dtype != weight.meta.dtype; });
  if (!weight.is_missing() && other == weight.views.end()) return true;
  faults().add("{}: {} (from {})", target_.label_of(id),
               weight.is_missing()
                   ? "it is a placeholder, so it has no values to change; fill it with 'pt2 materialize --weights'"
                   : fmt::format("its xl weight is kept as {} for a graph that takes {}; run 'pt2 materialize' first",
                                 name_of(other->dtype), name_of(weight.meta.dtype)),
               source.file.set.name);
  return false;
}

void DeltaPlanner::report_unused(const MatchedSource& source) {
  if (source.unused.empty()) return;
  check_unused(matcher_, std::array{&source}, matcher_.left_out(matcher_.sources(), Matcher::Given::in_part), on_unused,
               faults(), plan_.report);
}

void DeltaPlanner::suggest_flags(const MatchedSource& source) {
  std::vector<NameAndShape> wanted;
  for (const WeightId id : matcher_.logical().quantized().named_ids(plan_.models)) {
    if (!source.matches.contains(id))
      wanted.push_back({target_.at(id).name, target_.at(id).meta.layout.shape, target_.at(id).meta.dtype});
  }
  SourceNames names = names_of(std::array{&source});
  // The embedding has the shape of a tied head, but a source's head does not stand for the embedding.
  if (matcher_.ties().configured)
    std::erase_if(names.spare, [](const NameAndShape& item) { return item.name.starts_with("lm_head."); });
  // A LoRA fits a layer either way round.
  for (auto* list : {&wanted, &names.spare}) {
    for (NameAndShape& item : *list) {
      if (source.file.lora && item.shape.size() == 2) std::ranges::sort(item.shape);
    }
  }
  faults().suggest(suggest_renames(matcher_.names(), std::move(names), std::move(wanted)).flags);
}

void DeltaPlanner::finish(const std::string& headline) {
  planner_.check();
  faults().refuse_if_any(headline);
}

void plan_deltas(Operation& operation, Plan& plan, const DeltaPaths& deltas, const DeltaOptions& options,
                 DeltaPlanner::Purpose purpose) {
  if (deltas.empty()) fail_usage("no delta was given");
  DeltaPlanner planner(operation, plan, options, purpose);
  for (const Path& delta : deltas)
    planner.add(open_delta(operation, locate(operation, delta), options.names.key), &delta == &deltas.back());
  planner.finish(fmt::format("cannot apply to {}", plan.source().name));
}

}  // namespace pt2kit
