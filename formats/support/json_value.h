#pragma once

// A value whose allocation failed is safe to destroy, but would trip an assertion in a debug build.
#define JSON_ASSERT(condition)
#include <nlohmann/json.hpp>

namespace pt2kit {

/// A JSON value that keeps the order of keys. Looking up a key takes linear time, so iterate over large objects and use
/// `add_member`.
using Json = nlohmann::ordered_json;

}  // namespace pt2kit
