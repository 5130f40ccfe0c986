#pragma once

#include "lib/open/operation.h"
#include "lib/plan/quantizer.h"

namespace pt2kit {

/// Turns matches into the changes of a plan, and refuses changes that would give the wrong model. Filling, patching and
/// packing differ only in which matches they add.
class ChangePlanner {
 public:
  enum class Purpose : uint8_t {
    /// The result is a model that someone will run.
    serve,
    /// The changes were checked before, or only describe the weights that a delta starts from.
    describe,
  };

  /// `plan` and `rules` must outlive the planner.
  ChangePlanner(Operation& operation, Plan& plan, const NameRules& rules, Purpose purpose);

  Matcher& matcher() { return matcher_; }
  Quantizer& quantizer() { return quantizer_; }
  Faults& faults() { return faults_; }
  /// The pass after the changes that the plan had already.
  size_t first_pass() const { return first_pass_; }

  /// Adds the changes for one match, or a fault.
  void add(const MatchedSource& source, const Match& match, size_t pass);

  /// Checks the changes as a whole. Call it once, after the last `add`.
  void check();

 private:
  bool needs_no_change(const MatchedSource& source, const Match& match, const TargetRules& rules) const;
  void add_or_fail(const SourceEdits& edits, const Match& match, size_t pass);

  const ValueRules& value_rules_;
  Plan& plan_;
  Purpose purpose_;
  /// This is set only for a plan that has filled placeholders already.
  std::unique_ptr<const LogicalWeights> of_filled_;
  const LogicalWeights& logical_;
  Faults faults_;
  Matcher matcher_;
  Quantizer quantizer_;
  std::map<const MatchedSource*, SourceEdits> edits_;
  size_t first_change_;
  size_t first_pass_ = 1;  // Pass 0 is for the target's own values.
};

/// Fails if `--recipe` was given for a target that has no quantized weight.
void check_recipe(const ValueRules& rules, const QuantizedIndex& quantized);

}  // namespace pt2kit
