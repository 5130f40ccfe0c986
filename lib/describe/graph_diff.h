#pragma once

#include "lib/open/source.h"

namespace pt2kit {

/// How two archives differ apart from their weights and stack traces. Empty unless both sides are archives. Users'
/// extra files are no part of a model, so one that differs is a warning.
std::vector<std::string> graph_differences(const Source& old_side, const Source& new_side, const std::string& model,
                                           std::vector<std::string>& warnings);

}  // namespace pt2kit
