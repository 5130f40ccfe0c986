#pragma once

#include "lib/plan/plan.h"
#include "pt2kit/materialize.h"

namespace pt2kit {

/// Plans values for every placeholder, and for every other weight that a source matches. In the result each former
/// placeholder has a first home of its declared layout, which tied ones share.
void plan_fill(Operation& operation, Plan& plan, const MaterializeOptions& options);

}  // namespace pt2kit
