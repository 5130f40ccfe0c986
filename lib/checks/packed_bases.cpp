#include "lib/checks/packed_bases.h"

#include "formats/support/text.h"
#include "lib/edit/packed_edit.h"

namespace pt2kit {
namespace {

/// The changes that one packed delta makes.
using DeltaChanges = std::vector<const Change*>;

const PackedEdit& packed_edit_of(const Change& change) { return static_cast<const PackedEdit&>(*change.edit); }

void add_wrong_base(const std::string& names, const std::string& problem, Faults& faults) {
  faults.add_error(names, {ErrorKind::wrong_base, problem});
  faults.advise(
      "A packed delta applies only to the weights that make-delta was given as OLD; 'pt2 diff' shows how these "
      "differ.");
}

/// A delta fits its base or its result, and nothing between them.
void judge_tensors(Plan& plan, const DeltaChanges& changes, Faults& faults) {
  EditTally total;
  for (const Change* change : changes) total.merge(change->outcome->tally());
  for (const Change* change : changes) {
    const EditTally& tally = change->outcome->tally();
    if (tally.foreign_chunks > 0 || tally.checksum_error != 0 || (tally.result_chunks > 0 && total.base_chunks > 0)) {
      add_wrong_base(plan.result().label_of(change->id),
                     fmt::format("its values are not the base that {} was made from", change->source), faults);
    } else if (tally.unchecked_chunks > 0 && !change->is_base_vouched_for) {
      faults.add({Check::unknown_base,
                  fmt::format("{}: only a slice of it is held, so {} cannot show that it is the base",
                              plan.result().label_of(change->id), change->source),
                  "Follow a channel. Or make the delta with --base-version set to the version of the weights, which "
                  "must not be modified."});
    }
  }
  if (total.result_chunks > 0 && total.base_chunks == 0 && total.foreign_chunks == 0)
    plan.report.notes.push_back(fmt::format(
        "{} changes nothing: the weights equal its result, so it was applied before, or made with OLD and NEW swapped",
        changes[0]->source));
}

/// The digest of each tensor that the target holds whole. Tied names must have the same digest.
std::map<const PackedTensor*, const Change*> digested_tensors(const Plan& plan, const DeltaChanges& changes,
                                                              Faults& faults) {
  std::map<const PackedTensor*, const Change*> digested;
  for (const Change* change : changes) {
    const PackedTensor& tensor = packed_edit_of(*change).tensor();
    const EditTally& tally = change->outcome->tally();
    if (tensor.check != BaseCheck::group || tally.digested_chunks != static_cast<uint64_t>(tensor.chunk_count()))
      continue;
    const Change* first = digested.emplace(&tensor, change).first->second;
    if (first->outcome->tally().digest != tally.digest)
      add_wrong_base(plan.result().label_of(change->id),
                     fmt::format("it differs from {}, which it equals in the base of {}",
                                 plan.result().label_of(first->id), change->source),
                     faults);
  }
  return digested;
}

void judge_groups(Plan& plan, const DeltaChanges& changes, Faults& faults) {
  const PackedDelta& delta = packed_edit_of(*changes[0]).delta();
  const auto digested = digested_tensors(plan, changes, faults);
  size_t unchecked = 0;
  for (const HashGroup& group : delta.groups) {
    std::vector<uint64_t> digests;
    std::vector<std::string> names;
    for (const size_t index : group.tensors) {
      const auto found = digested.find(&delta.tensors[index]);
      if (found == digested.end()) continue;
      digests.push_back(found->second->outcome->tally().digest);
      names.push_back(plan.result().label_of(found->second->id));
    }
    if (digests.size() < group.tensors.size()) {
      unchecked += digests.size();
    } else if (HashGroup::hash_for(digests) != group.hash) {
      add_wrong_base(first_few(std::move(names)),
                     fmt::format("one of these is not the base that {} was made from", changes[0]->source), faults);
    }
  }
  if (unchecked > 0)
    plan.report.notes.push_back(
        fmt::format("{} leaves {} unchanged and unchecked, since they share a hash with tensors that are not here",
                    changes[0]->source, counted(unchecked, "tensor")));
}

}  // namespace

void judge_packed_bases(Plan& plan, Faults& faults) {
  std::map<size_t, DeltaChanges> by_pass;
  for (const Change& change : plan.changes) {
    if (dynamic_cast<const PackedEdit*>(change.edit.get()) != nullptr) by_pass[change.pass].push_back(&change);
  }
  for (const auto& [pass, changes] : by_pass) {
    judge_tensors(plan, changes, faults);
    judge_groups(plan, changes, faults);
  }
}

}  // namespace pt2kit
