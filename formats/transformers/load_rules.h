#pragma once

#include <set>

#include "formats/io/json.h"
#include "formats/support/pattern.h"

namespace pt2kit {

/// How a stored tensor lies in the model that transformers loads.
enum class LoadedLayout : uint8_t {
  same,
  /// The tensor is one part of one expert. A model stacks the experts along axis 0, and joins their parts along
  /// axis 1.
  stacked,
  /// The tensor is cut along axis 0 into one equal chunk for each name.
  chunked,
  transposed,
  /// Axes 1 and 2 change places, but only if the model's shape demands that.
  transposed_to_fit,
};

/// What becomes of one stored tensor when transformers loads it.
struct LoadedName {
  std::vector<std::string> names;
  LoadedLayout layout = LoadedLayout::same;
  int64_t expert = 0;
  size_t part = 0;
  size_t parts = 1;

  bool operator==(const LoadedName&) const = default;
};

/// The rules by which transformers renames and fuses stored tensors, for the class that a config names.
class LoadRules {
 public:
  explicit LoadRules(const Json& config);

  LoadedName loaded_name(std::string stored) const;
  /// The name of the base model within a model that has a head. transformers adds or drops it as needed.
  const std::string& prefix() const { return prefix_; }

 private:
  struct Rule {
    std::string scope;  // The prefix of the names that the rule is for, with its dot.
    LoadedLayout layout;
    std::vector<Pattern> from;
    std::vector<std::string> to;

    std::optional<LoadedName> apply(const std::string& name) const;
  };

  /// `claimed` has the classes and types whose rules an enclosing model has taken.
  void add_model(const Json& config, const std::string& type, const std::string& class_name, const std::string& scope,
                 std::set<std::string> claimed);
  void add_rules(const Json& rules, const std::string& scope);

  std::string prefix_;
  std::vector<Rule> renamings_;
  std::vector<Rule> converters_;
};

}  // namespace pt2kit
