#pragma once

#include <filesystem>
#include "formats/support/json_value.h"
#include "pt2kit/changes.h"
#include "pt2kit/inspect.h"

namespace pt2kit {

/// A number, or "inf", "-inf" or "nan".
Json json_number(double value);
Json json_delta(const DeltaInfo& delta);
Json json_changes(const ChangeReport& report, const std::filesystem::path& output);
/// A command's one document, with the version of its format first.
std::string document_text(std::string_view command, Json body);

}  // namespace pt2kit
