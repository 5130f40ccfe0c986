#include "lib/delta/lineage.h"

#include <array>

#include "formats/support/text.h"

namespace pt2kit {

bool covers_whole_model(const Matcher& matcher, const MatchedSource& source) {
  return matcher.models().size() == matcher.logical().target().models.size() &&
         matcher.left_out(std::array{&source}, Matcher::Given::in_full).empty();
}

// A delta that was copied out of a channel cannot go by its base's name, since every channel has a version "1".
bool does_version_show_base(const DeltaFile& delta, const Plan& plan) {
  if (delta.is_from_channel) return true;
  const auto base = delta.metadata_value(kBaseVersionKey);
  return delta.checks_whole_base() && base && plan.provenance.is_base(*base) && !plan.provenance.is_modified;
}

void check_version_follows(const DeltaFile& delta, const Plan& plan) {
  const std::optional<std::string>& version = plan.provenance.version;
  const auto base = delta.metadata_value(kBaseVersionKey);
  const auto next = delta.metadata_value(kVersionKey);
  // A packed delta knows its own result by hash, and changes nothing there.
  const bool is_harmless_replay = delta.checks_whole_base() && next && next == version;
  if (base && version && plan.provenance.has_name() && !plan.provenance.is_base(*base) && !is_harmless_replay) {
    fail_wrong_base("{} is for version {}, but the weights are at version {}: {}", delta.set.name, printable(*base),
                    printable(*version),
                    next == version ? "it was applied before" : "a step was skipped, or is being replayed");
  }
}

void check_base_is_known(Plan& plan, const Matcher& matcher, const MatchedSource& source, Faults& faults) {
  const DeltaFile& delta = source.file;
  const Provenance& provenance = plan.provenance;
  const auto base = delta.metadata_value(kBaseVersionKey);
  // Version 0 stands for the weights before any delta.
  const bool is_known = base && !provenance.is_changed_elsewhere &&
                        (provenance.has_name() || provenance.is_base(*base) || (!provenance.version && base == "0") ||
                         (delta.packed && base == provenance.version));
  if (base && !is_known && !delta.checks_whole_base() && !covers_whole_model(matcher, source)) {
    faults.add({Check::unknown_base,
                fmt::format("{} is for version {}, and {}", delta.set.name, *base,
                            provenance.is_changed_elsewhere
                                ? "another program has changed the weights since their version was recorded"
                            : provenance.version
                                ? fmt::format("the weights' version {} is only the number of an entry in a channel",
                                              *provenance.version)
                                : "the weights have no recorded version"),
                "Apply that version's whole weights first, with --new-version to record it."});
  } else if (provenance.is_modified && provenance.version && !delta.metadata_value(kBaseModifiedKey) &&
             !covers_whole_model(matcher, source)) {
    plan.report.warnings.push_back(fmt::format("{} is applied to weights that were modified after version {}",
                                               delta.set.name, *provenance.version));
  }
}

void record_delta_version(Plan& plan, const Matcher& matcher, const MatchedSource& source) {
  const DeltaFile& delta = source.file;
  plan.provenance.is_changed_elsewhere = false;  // The flag `is_modified` carries this fact on.
  const auto next = delta.metadata_value(kVersionKey);
  if (plan.is_named_by_caller) {
    plan.version_of_sources = next && !next->empty() ? next : std::nullopt;
    if (plan.version_of_sources) plan.provenance.set_version(next);
    return;
  }
  if (!next) return set_modified(plan, fmt::format("{} names no version", delta.set.name));
  if (delta.packed && next->empty()) {
    if (source.leaves_part_out) return set_modified(plan, fmt::format("only part of {} is applied", delta.set.name));
    plan.report.notes.emplace_back("the weights have no version again, as before the change that was undone");
    plan.provenance.set_version(std::nullopt);
    plan.provenance.is_modified = false;
    return;
  }
  const bool is_replay = next == plan.provenance.version;
  if (!is_replay) plan.report.notes.push_back(fmt::format("the version is now {}", *next));
  plan.provenance.set_version(next);
  if (plan.provenance.is_modified && covers_whole_model(matcher, source)) plan.provenance.is_modified = false;
  if (source.leaves_part_out) set_modified(plan, fmt::format("only part of {} is applied", delta.set.name));
  if (delta.metadata_value(kModifiedKey))
    set_modified(plan, fmt::format("{} brings back weights that had been changed", delta.set.name));
  if (is_replay && delta.lora) set_modified(plan, fmt::format("{} is added a second time", delta.set.name));
}

void set_modified(Plan& plan, const std::string& cause) {
  if (!plan.provenance.version) return;
  plan.provenance.is_modified = true;
  plan.report.warnings.push_back(
      fmt::format("{}, so the weights are called version {} and marked as modified; --new-version names them", cause,
                  *plan.provenance.version));
}

void record_version(Plan& plan, const std::string& version) {
  plan.provenance.set_version(version);
  plan.provenance.is_modified = plan.provenance.is_changed_elsewhere = false;
  plan.report.notes.push_back(fmt::format("the version is now {}", version));
}

}  // namespace pt2kit
