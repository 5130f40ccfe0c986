#pragma once

#include <string>

#include "lib/match/matcher.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Whether a source replaces or checks every weight, so that what they were before no longer matters.
bool covers_whole_model(const Matcher& matcher, const MatchedSource& source);

/// Refuses a delta for another version than the recorded one.
void check_version_follows(const DeltaFile& delta, const Plan& plan);

/// Adds a fault if a delta names a base, and neither a record nor its own checksums show that the weights are that.
void check_base_is_known(Plan& plan, const Matcher& matcher, const MatchedSource& source, Faults& faults);

/// Records the version that a delta gives, and whether the weights are then truly that version.
void record_step(Plan& plan, const Matcher& matcher, const MatchedSource& source);

/// Says that the weights no longer are what their version names, if they have one.
void mark_modified(Plan& plan, const std::string& cause);

/// Records a version on the user's word.
void record_version(Plan& plan, const std::string& version);

}  // namespace pt2kit
