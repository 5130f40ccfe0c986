#pragma once

#include "lib/open/operation.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Writes the packed delta that takes the weights that a plan changes back to what they are, and to their `provenance`.
void write_undo(Operation& operation, Plan& plan, const Provenance& provenance, const Path& path);

}  // namespace pt2kit
