#pragma once

#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <vector>
#include "formats/pt2/graph/program.h"

namespace pt2kit {

/// What an operator does, as far as following a tensor through a graph needs to know.
enum class Role : uint8_t {
  describes,  // The operator looks at sizes or dtypes, and at no value.
  views,      // Its result may be the memory of its first input.
  copies,     // The same values, perhaps in another dtype.
  scales,
  shifts,
  multiplies_matrices,
  wraps,  // The operator runs subgraphs or another operator.
  other,
};

struct Operator {
  std::string_view name;  // "add" for "aten.add_.Tensor".
  Role role = Role::other;
  bool is_in_place = false;
  bool is_aten = false;  // An operator outside ATen may have unknown side effects.
};

/// Describes each operator of a program once.
class Operators {
 public:
  const Operator& of(const Node& node);

 private:
  std::unordered_map<const char*, Operator> known_;  // Equal targets share one text.
};

/// For each value, whether it can reach an output or have any other effect.
std::vector<bool> live_values(const Program& program);
/// For each value, whether a node writes to its memory, through it or through a view that is made of it.
std::vector<bool> written_values(const Program& program);

}  // namespace pt2kit
