#pragma once

#include "lib/forward/plugin/forward_api.h"

namespace pt2kit {

/// Loads the plug-in on first use: the file that PT2KIT_FORWARD_PLUGIN names, or the file beside this library. If there
/// is none, the error says how to get it.
const ForwardApi& forward_api();

}  // namespace pt2kit
