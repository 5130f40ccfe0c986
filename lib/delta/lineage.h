#pragma once

#include <string>

#include "lib/match/matcher.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Whether a source replaces or checks every weight, so that the earlier values no longer matter.
bool covers_whole_model(const Matcher& matcher, const MatchedSource& source);

/// Whether the recorded version shows that the weights are a delta's base, where the delta's own checks cannot.
bool does_version_show_base(const DeltaFile& delta, const Plan& plan);

/// Refuses a delta for another version than the recorded one.
void check_version_follows(const DeltaFile& delta, const Plan& plan);

/// Adds a fault if a delta names a base, and neither a record nor the delta's own checksums show that the weights are
/// that base.
void check_base_is_known(Plan& plan, const Matcher& matcher, const MatchedSource& source, Faults& faults);

/// Records the version that a delta gives, and whether the weights are then truly that version.
void record_delta_version(Plan& plan, const Matcher& matcher, const MatchedSource& source);

/// Records that the weights are no longer the version that they name, if they name one.
void set_modified(Plan& plan, const std::string& cause);

/// Records a version on the user's word.
void record_version(Plan& plan, const std::string& version);

}  // namespace pt2kit
