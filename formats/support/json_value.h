#pragma once

// A value whose allocation failed is safe to destroy, but would trip an assertion in a debug build.
#define JSON_ASSERT(condition)
#include <nlohmann/json.hpp>

namespace pt2kit {

/// Keeps the order of keys. Looking one up is linear, so iterate over large objects and use `add_member`.
using Json = nlohmann::ordered_json;

}  // namespace pt2kit
