#pragma once

#include "lib/plan/change_set.h"
#include "pt2kit/apply_delta.h"

namespace pt2kit {

/// Matches and validates a chain of deltas, and moves `version` along their lineage. No weight is read.
ChangeSet plan_deltas(const Archive& archive, const std::vector<size_t>& models, const DeltaPaths& deltas,
                      const DeltaOptions& options, CrcAudit* audit, std::optional<std::string>& version,
                      ChangeReport& report);

}  // namespace pt2kit
