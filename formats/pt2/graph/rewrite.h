#pragma once

#include <map>

#include "formats/io/patched_bytes.h"
#include "formats/pt2/graph/program.h"

namespace pt2kit {

/// Changes to a program. They are patches to its text, so all that we do not understand stays as it is.
class GraphRewrite {
 public:
  explicit GraphRewrite(const Program& program);

  const Device& device_of(size_t value) const { return changes_[value]->second; }
  /// Moves a value to a device. Call it once for each value. `at_start` also sets the value's storage offset to 0.
  void move_value(size_t value, const Device& device, bool at_start);
  void move_argument(const Argument& argument, const Device& device);

  /// Makes a node that names no device call another operator with the same arguments. A `size` becomes a `shape`.
  void retarget(const Node& node, std::string_view target) { retargeted_.emplace_back(&node, target); }

  bool is_empty() const { return patches_.empty() && retargeted_.empty(); }
  /// Returns the patched text. `original` is the text that the program was read from.
  Bytes apply(Bytes original) const;

 private:
  /// The text of a new record, or null if the old record still serves.
  using Text = std::shared_ptr<const std::string>;

  const Program& program_;
  std::map<std::tuple<const ValueType*, std::string, bool>, std::pair<Text, Device>> records_;
  std::vector<const std::pair<Text, Device>*> changes_;  // The change of each value.
  std::vector<BytePatch> patches_;
  std::vector<std::pair<const Node*, std::string_view>> retargeted_;
};

}  // namespace pt2kit
