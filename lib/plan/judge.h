#pragma once

#include "lib/plan/plan.h"

namespace pt2kit {

/// Call once a sink has run the edits. Refuses what they met and the policy forbids, and lists the changes in the
/// report.
void judge(Plan& plan);

/// A cast of one tensor, and what it met.
struct CastMet {
  std::string_view label;
  std::string_view source;
  DType from;
  DType to;
  const EditTally& tally;
};

/// Adds a fault for each kind of value that the cast could not carry over.
void judge_cast(const CastMet& cast, bool saturate, Faults& faults);

/// The same change, with the figures of its tally.
TensorChange with_tally(TensorChange change, const EditTally& tally);

}  // namespace pt2kit
