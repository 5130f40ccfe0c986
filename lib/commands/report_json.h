#pragma once

#include <filesystem>
#include "formats/support/json_value.h"
#include "pt2kit/changes.h"
#include "pt2kit/inspect.h"

namespace pt2kit {

struct JsonMember {
  const char* key;
  mutable Json value;
};

/// An object whose values are moved into it. nlohmann/json would copy all earlier members each time an object grows.
Json json_object(std::initializer_list<JsonMember> members);
/// A number, or "inf", "-inf" or "nan".
Json json_number(double value);
/// A text, or null.
inline Json json_text(const std::optional<std::string>& text) { return text ? Json(*text) : Json(); }
Json json_delta(const DeltaInfo& delta);
Json json_changes(const ChangeReport& report, const std::filesystem::path& output);
/// The members of `first`, and then those of `second`.
Json json_joined(Json first, Json second);
/// A command's one document, with the version of its format first.
std::string document_text(std::string_view command, Json body);
/// The time of an event that happens now.
std::string event_time();
/// A document of one line, for one event of a follower.
std::string event_text(std::string_view event, Json body);

}  // namespace pt2kit
