#pragma once

#include <cstdint>
#include <string>
#include "lib/open/delta_file.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// How much of a delta a plan takes.
enum class Coverage : uint8_t {
  part_of_delta,
  whole_delta,
  whole_model,  // It also replaces or checks every weight, so what they were before no longer matters.
};

/// Refuses a delta for another version.
void check_base_version(const DeltaFile& delta, Plan& plan);
/// Records the version that a delta gives, and whether the weights are then truly that version.
void record_step(const DeltaFile& delta, Coverage coverage, Plan& plan);
/// Says that the weights no longer are what their version names, if they have one.
void mark_modified(Plan& plan, const std::string& cause);
/// Records a version on the user's word.
void record_version(Plan& plan, const std::string& version);

}  // namespace pt2kit
