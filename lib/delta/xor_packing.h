#pragma once

#include "lib/match/name_matcher.h"
#include "lib/open/delta_file.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Turns the tensors of an XOR delta that the target has into a packed delta, against the weights as the plan leaves
/// them so far. A frame and its checksum can be read only from start to end, and a packed delta in any order.
void pack_xor_delta(DeltaFile& delta, const Plan& plan, const NameMatcher& matcher, bool is_reversed, Job& job);

}  // namespace pt2kit
