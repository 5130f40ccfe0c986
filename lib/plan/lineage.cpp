#include "lib/plan/lineage.h"

#include "formats/support/text.h"

namespace pt2kit {

void check_base_version(const DeltaFile& delta, Plan& plan) {
  const std::optional<std::string>& version = plan.notes.version;
  const auto base = delta.note(kBaseVersionKey);
  const auto next = delta.note(kVersionKey);
  // A packed delta knows its own result by hash, and changes nothing there.
  const bool is_harmless_replay = delta.packed && next && next == version;
  if (base && version && base != version && !is_harmless_replay) {
    fail_wrong_base("{} is for version {}, but the weights are at version {}: {}", delta.set.name, printable(*base),
                    printable(*version),
                    next == version ? "it was applied before" : "a step was skipped, or is being replayed");
  }
  if (base && !version)
    plan.report.warnings.push_back(
        fmt::format("{} is for version {}, and no version is recorded to check that against", delta.set.name, *base));
  if (plan.notes.is_modified && version && !delta.note(kBaseModifiedKey)) {
    plan.report.warnings.push_back(
        fmt::format("{} is applied to weights that were modified after version {}", delta.set.name, *version));
  }
}

void record_step(const DeltaFile& delta, Coverage coverage, Plan& plan) {
  const auto next = delta.note(kVersionKey);
  if (plan.is_named_by_caller) {
    if (next && !next->empty()) plan.notes.version = next;
    return;
  }
  if (!next) return mark_modified(plan, fmt::format("{} names no version", delta.set.name));
  if (delta.packed && next->empty()) {
    if (coverage == Coverage::part_of_delta)
      return mark_modified(plan, fmt::format("only part of {} is applied", delta.set.name));
    plan.report.notes.emplace_back("the weights are back to those from before any version");
    plan.notes.version.reset();
    plan.notes.is_modified = false;
    return;
  }
  const bool is_replay = next == plan.notes.version;
  if (!is_replay) plan.report.notes.push_back(fmt::format("the version is now {}", *next));
  plan.notes.version = next;
  if (coverage == Coverage::whole_model) plan.notes.is_modified = false;
  if (coverage == Coverage::part_of_delta)
    mark_modified(plan, fmt::format("only part of {} is applied", delta.set.name));
  if (delta.note(kModifiedKey))
    mark_modified(plan, fmt::format("{} brings back weights that had been changed", delta.set.name));
  if (is_replay && delta.lora) mark_modified(plan, fmt::format("{} is added a second time", delta.set.name));
}

void mark_modified(Plan& plan, const std::string& cause) {
  if (!plan.notes.version) return;
  plan.notes.is_modified = true;
  plan.report.warnings.push_back(
      fmt::format("{}, so the weights are called version {} and marked as modified; --new-version names them", cause,
                  *plan.notes.version));
}

void record_version(Plan& plan, const std::string& version) {
  plan.notes.version = version;
  plan.notes.is_modified = false;
  plan.report.notes.push_back(fmt::format("the version is now {}", version));
}

}  // namespace pt2kit
