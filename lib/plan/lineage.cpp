#include "lib/plan/lineage.h"

#include "formats/support/text.h"

namespace pt2kit {

void follow_lineage(const DeltaFile& delta, Plan& plan) {
  std::optional<std::string>& version = plan.notes.version;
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
  if (!next && version)
    plan.report.warnings.push_back(fmt::format(
        "{} names no version, so the weights change and are still called version {}", delta.set.name, *version));
  if (!next || next == version) return;
  plan.report.notes.push_back(fmt::format("the version is now {}", *next));
  version = next;
}

}  // namespace pt2kit
