#pragma once

#include <deque>
#include <memory>

#include "formats/support/fail.h"
#include "lib/match/renamer.h"
#include "lib/plan/change_set.h"

namespace pt2kit {

/// What became of one name of a source.
struct NameMatch {
  std::optional<Target> target;
  std::string name;      // After renaming.
  bool skipped = false;  // By `--only` or `--exclude`.
  std::optional<Target> skipped_target = {};
};

/// Matches sources' names to the weights of some of an archive's models, or to the tensors of another source.
class NameMatcher {
 public:
  NameMatcher(const Archive& archive, const std::vector<size_t>& models, const NameRules& rules);
  /// The `weight` of a target is then an index of the set's tensors.
  NameMatcher(const TensorSet& set, const NameRules& rules);

  /// One result for each name, no two with the same target. Ambiguities go to `faults`.
  std::vector<NameMatch> match(const std::vector<std::string>& names, Faults& faults,
                               std::vector<std::string>& notes) const;
  /// The weight that has exactly this name, or this "MODEL:NAME".
  Target require(const std::string& name) const;
  /// Whether several models hold this name.
  bool is_ambiguous(const std::string& name) const;
  std::string rename(const std::string& name) const { return rename_(name); }
  /// Call after the last source. A rule that matched no name on either side is probably mistyped.
  void warn_of_idle_rules(std::vector<std::string>& warnings) const;

 private:
  struct Known {
    Target target;
    std::string model;
    std::string name;

    std::string label() const { return model.empty() ? name : model + ":" + name; }
  };
  using Index = std::unordered_map<std::string, std::vector<const Known*>>;

  void add(Known known);
  void note_globs_matching(std::string_view model, const std::string& name) const;
  bool is_selected(const std::string& given, const Known& known) const;
  size_t count_known(const std::vector<NameMatch>& matches, size_t dropped) const;
  std::string drop_common_wrappers(std::vector<NameMatch>& matches) const;
  /// The candidates for a name, and the cost of finding them: 0 if it is exact, and more the more it was changed.
  std::pair<const std::vector<const Known*>*, size_t> look_up(const std::string& name,
                                                              const std::string& original) const;

  std::string holder_;
  const NameRules& rules_;
  mutable Renamer rename_;
  std::set<std::string> other_models_;
  mutable std::set<std::string> matched_globs_;
  std::deque<Known> known_;
  Index exact_;
  Index unwrapped_;
};

}  // namespace pt2kit
