#pragma once

#include <span>

#include "lib/commands/request.h"
#include "pt2kit/pt2kit.h"
#include "pt2kit/resident_model.h"

namespace pt2kit {

// Each of these readers fails on a name that it does not know.
LoadOptions read_load_options(std::span<const pt2kit_option> options, Execution& execution);
/// Reads the options that `declare` adds.
void read_options(std::span<const pt2kit_option> options, const std::function<void(OptionSet&)>& declare);
DeltaOptions read_delta_options(std::span<const pt2kit_option> options);

}  // namespace pt2kit
