#pragma once

#include "lib/extract/output_tensor.h"
#include "lib/fill/fill.h"
#include "lib/open/open_target.h"
#include "lib/open/source.h"
#include "lib/pack/packing.h"
#include "pt2kit/make_delta.h"

namespace pt2kit {

/// The two sides of `make-delta`, as plans. The base is OLD, or the target of `--like` with OLD's values. NEW is then
/// applied to the base as a whole checkpoint would be, under the same rules.
class DeltaSides {
 public:
  /// Refuses whatever differs and a delta cannot carry. The sources and the options must outlive this object.
  DeltaSides(Operation& operation, const Source& before, const Source& after, const MakeDeltaOptions& options);

  /// The tensors to pack. Packing them runs both plans.
  Packing packing() const;
  /// The metadata that tells the delta's target which adapters its result holds.
  Metadata adapter_records() const;

  /// Refuses the values that the rules forbid, and returns the report of the new side. Call it once the delta is
  /// packed.
  ChangeReport conclude();

 private:
  void plan_old_side(const Source& before, const Source& after);
  void plan_new_side(const Source& before, const Source& after);

  Operation& operation_;
  const MakeDeltaOptions& options_;
  std::optional<OpenTarget> like_;
  std::unique_ptr<Plan> old_plan_;  // This plan is null without `--like`.
  GivenWeights old_weights_;
  Checkpoint old_checkpoint_;  // The checkpoint is empty if OLD is an archive.
  Target base_;
  MergedAdapters old_adapters_;
  std::unique_ptr<Plan> new_plan_;
};

}  // namespace pt2kit
