#include "lib/delta/lineage.h"

#include <array>

#include "formats/support/text.h"

namespace pt2kit {

bool covers_whole_model(const Matcher& matcher, const MatchedSource& source) {
  return matcher.models().size() == matcher.logical().target().models.size() &&
         matcher.left_out(std::array{&source}, Matcher::Given::in_full).empty();
}

void check_version_follows(const DeltaFile& delta, const Plan& plan) {
  const std::optional<std::string>& version = plan.notes.version;
  const auto base = delta.note(kBaseVersionKey);
  const auto next = delta.note(kVersionKey);
  // A packed delta knows its own result by hash, and changes nothing there.
  const bool is_harmless_replay = delta.checks_whole_base() && next && next == version;
  if (base && version && base != version && !is_harmless_replay) {
    fail_wrong_base("{} is for version {}, but the weights are at version {}: {}", delta.set.name, printable(*base),
                    printable(*version),
                    next == version ? "it was applied before" : "a step was skipped, or is being replayed");
  }
}

void check_base_is_known(Plan& plan, const Matcher& matcher, const MatchedSource& source, Faults& faults) {
  const DeltaFile& delta = source.file;
  const Notes& notes = plan.notes;
  const auto base = delta.note(kBaseVersionKey);
  // Version 0 is what weights are before any step.
  const bool is_known = !notes.is_changed_elsewhere && (notes.version || base == "0");
  if (base && !is_known && !delta.checks_whole_base() && !covers_whole_model(matcher, source)) {
    faults.add({Check::unknown_base,
                fmt::format("{} is for version {}, and {}", delta.set.name, *base,
                            notes.is_changed_elsewhere
                                ? "another program has changed the weights since their version was recorded"
                                : "the weights have no recorded version"),
                "Apply that version's whole weights first, with --new-version to record it."});
  } else if (notes.is_modified && notes.version && !delta.note(kBaseModifiedKey) &&
             !covers_whole_model(matcher, source)) {
    plan.report.warnings.push_back(
        fmt::format("{} is applied to weights that were modified after version {}", delta.set.name, *notes.version));
  }
}

void record_step(Plan& plan, const Matcher& matcher, const MatchedSource& source) {
  const DeltaFile& delta = source.file;
  plan.notes.is_changed_elsewhere = false;  // The mark `modified` carries that on.
  const auto next = delta.note(kVersionKey);
  if (plan.is_named_by_caller) {
    if (next && !next->empty()) plan.notes.version = next;
    return;
  }
  if (!next) return mark_modified(plan, fmt::format("{} names no version", delta.set.name));
  if (delta.packed && next->empty()) {
    if (source.leaves_part_out) return mark_modified(plan, fmt::format("only part of {} is applied", delta.set.name));
    plan.report.notes.emplace_back("the weights are back to those from before any version");
    plan.notes.version.reset();
    plan.notes.is_modified = false;
    return;
  }
  const bool is_replay = next == plan.notes.version;
  if (!is_replay) plan.report.notes.push_back(fmt::format("the version is now {}", *next));
  plan.notes.version = next;
  if (plan.notes.is_modified && covers_whole_model(matcher, source)) plan.notes.is_modified = false;
  if (source.leaves_part_out) mark_modified(plan, fmt::format("only part of {} is applied", delta.set.name));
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
  plan.notes.is_modified = plan.notes.is_changed_elsewhere = false;
  plan.report.notes.push_back(fmt::format("the version is now {}", version));
}

}  // namespace pt2kit
