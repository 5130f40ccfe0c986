#pragma once

#include "lib/match/matcher.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Whether a source is an adapter that the weights hold already, and so changes nothing. Adds a fault if it is an
/// adapter, and the record shows that merging it may give the wrong model.
bool is_merged_already(Plan& plan, const Matcher& matcher, const MatchedSource& source, Faults& faults);

/// Brings the record of merged adapters up to date with sources that are applied together.
void record_adapters(Plan& plan, const Matcher& matcher, std::span<const MatchedSource* const> sources);

}  // namespace pt2kit
