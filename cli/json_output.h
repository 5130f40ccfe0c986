#pragma once

#include "formats/support/json_value.h"

#include "pt2kit/inspect.h"

namespace pt2 {

using pt2kit::Json;

/// A number, or "inf", "-inf" or "nan".
Json json_number(double value);
Json json_delta(const pt2kit::DeltaInfo& delta);

/// Prints a command's one document, with the version of its format first.
void print_json(std::string_view command, Json body);

}  // namespace pt2
