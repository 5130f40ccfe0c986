#pragma once

#include <map>

#include "formats/pt2/archive.h"
#include "formats/support/fail.h"
#include "lib/plan/view_edit.h"
#include "pt2kit/changes.h"

namespace pt2kit {

/// A weight of an archive.
struct Target {
  size_t model = 0;
  size_t weight = 0;

  auto operator<=>(const Target&) const = default;
};

inline const Weight& weight_at(const Archive& archive, Target target) {
  return archive.models[target.model].weights[target.weight];
}
inline Weight& weight_at(Archive& archive, Target target) {
  return archive.models[target.model].weights[target.weight];
}

/// The weight's name, behind its model's if the archive has several.
std::string label_of(const Archive& archive, Target target);

/// The tensors of some models, in order.
std::vector<Target> targets_of(const Archive& archive, const std::vector<size_t>& models);

struct Change {
  Target target;
  size_t step = 0;
  std::shared_ptr<const Edit> edit;
  TensorChange description;
  std::unique_ptr<Outcome> outcome = std::make_unique<Outcome>();
};

struct ValuePolicy {
  bool saturate = false;
  bool refuse_nan = false;
};

/// Adds a fault for each kind of value that a cast could not carry over.
void judge_cast(const std::string& label, const EditTally& tally, std::string_view source, DType from, DType to,
                bool saturate, Faults& faults);

/// All that one command does to an archive's weights, validated as far as can be without reading them.
class ChangeSet {
 public:
  void add(const Archive& archive, Target target, size_t step, std::shared_ptr<const Edit> edit,
           TensorChange description);
  const std::vector<Change>& changes() const { return changes_; }

  /// The edits of each storage that is a home of a changed weight.
  std::map<size_t, std::vector<ViewEdit>> edits_by_storage(const Archive& archive) const;

  /// Call once the edits have run. Refuses what they met and the policy forbids, and fills in the report.
  void conclude(const Archive& archive, const std::vector<size_t>& models, ValuePolicy policy,
                ChangeReport& report) const;

 private:
  std::vector<Change> changes_;
};

}  // namespace pt2kit
