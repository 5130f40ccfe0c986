#pragma once

#include "lib/plan/change_set.h"
#include "pt2kit/materialize.h"

namespace pt2kit {

/// Plans values for every placeholder of `models`, and for every other weight that a source matches. Afterwards each
/// placeholder has a first home of its declared layout, which tied ones share, and is no placeholder any more.
ChangeSet plan_fill(Archive& archive, const std::vector<size_t>& models, const MaterializeOptions& options,
                    CrcAudit* audit, ChangeReport& report);

}  // namespace pt2kit
