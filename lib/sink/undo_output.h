#pragma once

#include "lib/open/operation.h"
#include "lib/pack/packing.h"

namespace pt2kit {

/// Writes the packed delta that takes the weights that a plan changes back to what they are, and to their `provenance`.
/// `comparer_for` may give a way to compare a weight's new values with its present ones without reading either.
void write_undo(Operation& operation, Plan& plan, const Provenance& provenance, const Path& path,
                const std::function<TileComparer(WeightId)>& comparer_for = {});

}  // namespace pt2kit
