#include "lib/sink/undo_output.h"

#include "lib/extract/output_tensor.h"
#include "lib/pack/packer.h"
#include "lib/plan/planned_values.h"

namespace pt2kit {
namespace {

/// The weights that change. To make a modified version exact again, an undo must check all the others too.
std::set<WeightId> weights_to_undo(const Plan& plan, const Provenance& before) {
  const Target& target = plan.source();
  const bool changes_any = std::ranges::any_of(plan.changes, &Change::elements);
  std::set<WeightId> ids;
  for (const Change& change : plan.changes) {
    if (change.elements > 0 || !changes_any) ids.insert(change.id);
  }
  if (!before.version || before.is_modified || !plan.provenance.is_modified) return ids;
  for (const WeightId id : target.tensor_ids(plan.models)) {
    if (!target.at(id).views.empty() && !target.at(id).in_constants()) ids.insert(id);
  }
  return ids;
}

Metadata undo_metadata(const Provenance& base, const Provenance& result) {
  Metadata metadata;
  if (base.version) metadata[kBaseVersionKey] = *base.version;
  if (base.version || result.version) metadata[kVersionKey] = result.version.value_or("");
  if (base.version && base.is_modified) metadata[kBaseModifiedKey] = "1";
  if (result.version && result.is_modified) metadata[kModifiedKey] = "1";
  if (!base.adapters.empty() || !result.adapters.empty()) {
    metadata[kAdaptersKey] = dump_json(result.adapters.json());
    metadata[kBaseAdaptersKey] = dump_json(base.adapters.json());
  }
  return metadata;
}

}  // namespace

void write_undo(Operation& operation, Plan& plan, const Provenance& provenance, const Path& path,
                const std::function<TileComparer(WeightId)>& comparer_for) {
  const Target& target = plan.source();
  PlannedValues planned(plan);
  Packing packing;
  for (const WeightId id : weights_to_undo(plan, provenance)) {
    const Tensor present = target.values_of(target.at(id).views[0]);
    packing.add(
        target.label_of(id),
        {.before = planned.of(id), .after = present, .comparer = comparer_for ? comparer_for(id) : TileComparer()});
  }
  for (const auto& [name, file] : plan.files) packing.files.push_back({name, file.after, file.before});
  const WrittenDelta undo = write_packed(operation.create(path), std::move(packing),
                                         undo_metadata(plan.provenance, provenance), operation.job());
  // A second run of the same line must not lose the undo of the first.
  const bool keeps_old = undo.tables.changed_words() == 0 && plan.files.empty() && is_present(path);
  if (keeps_old) operation.discard_last_output();
  plan.report.notes.push_back(keeps_old ? fmt::format("no value changes, so {} is left as it is", path.string())
                                        : fmt::format("applying {} undoes this", path.string()));
}

}  // namespace pt2kit
