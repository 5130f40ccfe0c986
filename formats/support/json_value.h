#pragma once

// A value whose allocation failed is safe to destroy, but would trip an assertion in a debug build.
#define JSON_ASSERT(condition)
#include <nlohmann/json.hpp>

// nlohmann allocates a stack to destroy a value, so running out of memory would end the embedding program. Recursion
// needs none, and the limit on nesting bounds it.
template <>
inline void nlohmann::ordered_json::json_value::destroy(value_t t) {
  if (t == value_t::object) delete object;
  if (t == value_t::array) delete array;
  if (t == value_t::string) delete string;
  if (t == value_t::binary) delete binary;
}

namespace pt2kit {

/// Keeps the order of keys. Looking one up is linear, so iterate over large objects and use `add_member`.
using Json = nlohmann::ordered_json;

}  // namespace pt2kit
