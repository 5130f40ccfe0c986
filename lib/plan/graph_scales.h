#pragma once

#include "formats/io/patched_bytes.h"
#include "formats/pt2/archive.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// The patches that give a graph's nodes the plan's new scales, by the entry of each graph. No patch changes a length.
std::map<std::string, std::vector<BytePatch>> graph_scale_patches(const Archive& archive, const Plan& plan);

/// Adds the patched graphs to the plan's entries.
void plan_graph_scales(const Archive& archive, Plan& plan);

}  // namespace pt2kit
