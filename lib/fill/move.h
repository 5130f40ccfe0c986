#pragma once

#include "formats/pt2/archive.h"
#include "lib/plan/plan.h"
#include "pt2kit/materialize.h"

namespace pt2kit {

/// Fails if `--inputs` or a key of `--place` has nothing to apply to.
void check_move_options(const Plan& plan, const MaterializeOptions& options);

/// Sends the weights, graph and sample inputs of each model to their devices. Fill the placeholders first.
void plan_move(Operation& operation, Plan& plan, const Archive& archive, const MaterializeOptions& options);

}  // namespace pt2kit
