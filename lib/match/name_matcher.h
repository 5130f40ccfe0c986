#pragma once

#include <deque>
#include <memory>

#include <span>
#include <unordered_set>
#include "formats/support/fail.h"
#include "formats/target/target.h"
#include "lib/logical/quantized_index.h"
#include "lib/match/renamer.h"
#include "pt2kit/changes.h"

namespace pt2kit {

/// What became of one name of a source.
struct NameMatch {
  std::optional<WeightId> id;
  std::string name;      // After renaming.
  bool skipped = false;  // Whether `--only` or `--exclude` left the name out.
  std::optional<WeightId> skipped_id = {};
};

/// A name without `module.` in front, and without the parts that `torch.compile`, FSDP and activation checkpointing put
/// anywhere in it.
std::string without_wrappers(std::string name);

/// Matches sources' names to the weights of some of an archive's models, or to the tensors of another source.
class NameMatcher {
 public:
  /// A weight that names can match.
  struct Known {
    WeightId id;
    std::string model;
    std::string name;
    Shape shape = {};
    /// Whether the weight is of a checkpoint's main model, which has the first right to a name with no "MODEL:".
    bool is_main = false;

    std::string label() const { return model.empty() ? name : model + ":" + name; }
  };

  /// This matcher also knows the float names of quantized weights.
  NameMatcher(const QuantizedIndex& quantized, const std::vector<size_t>& models, const NameRules& rules);
  /// This matcher's `WeightId::weight` is an index of the set's tensors.
  NameMatcher(const TensorSet& set, const NameRules& rules);

  /// Gives a result for each name, no two with the same weight. Ambiguities go to `faults`. `converted` may have, for
  /// each name, the weight that it is known to mean, or null.
  std::vector<NameMatch> match(const std::vector<std::string>& names, Faults& faults, std::vector<std::string>& notes,
                               std::span<const Known* const> converted = {}) const;
  /// Like `match`, with no faults or notes, for a look ahead at names that `match` will be given.
  std::vector<NameMatch> match_quietly(const std::vector<std::string>& names) const;
  /// The weight that has exactly this name, or this "MODEL:NAME".
  WeightId require(const std::string& name) const;
  const std::deque<Known>& known() const { return known_; }
  /// The clues of each model, by the name in its weights' `model`.
  const std::map<std::string, SchemeClues>& clues() const { return clues_; }
  const NameRules& rules() const { return rules_; }
  bool knows(const std::string& name) const { return exact_.contains(name); }
  bool has_renames() const { return !rules_.rename.empty() || !rules_.rename_regex.empty(); }
  /// Whether several models hold this name.
  bool is_ambiguous(const std::string& name) const;
  std::string rename(const std::string& name) const { return rename_(name); }
  /// Records a file that `--exclude` may be meant for, so that such a glob is not idle.
  void record_file(const std::string& name) const { record_globs_matching({}, name); }
  /// Warns of each rule that matched no name on either side, since it is probably mistyped. Call it after the last
  /// source.
  void warn_of_idle_rules(std::vector<std::string>& warnings) const;

 private:
  using Index = std::unordered_map<std::string, std::vector<const Known*>>;

  /// How far a name was changed to find its weight. Of two names for one weight, the nearer is taken.
  struct Distance {
    enum class Kind : uint8_t { none, rules_undone, prefix_dropped, all_wrappers_dropped };

    Kind kind = Kind::none;
    size_t dropped = 0;  // The length of the dropped prefix.

    auto operator<=>(const Distance&) const = default;
  };
  struct Candidates {
    std::span<const Known* const> weights;
    Distance distance = {};
  };
  /// The name, by its index, that has the best right to a weight so far.
  struct Claim {
    size_t name;
    Distance distance;
  };

  void add(Known known);
  void record_globs_matching(std::string_view model, const std::string& name) const;
  bool is_selected(const std::string& given, const Known& known) const;
  size_t count_known(const std::vector<NameMatch>& matches, size_t dropped) const;
  std::string drop_common_wrappers(std::vector<NameMatch>& matches) const;
  Candidates look_up(const std::string& name, const std::string& original) const;
  /// Whether a name that fits no weight is one that the user left out.
  bool is_left_out(const std::string& given, const std::string& renamed) const;
  /// The one weight that a name means. Returns null if there is none, and `match` then says whether the user wanted
  /// that.
  const Known* choose(const std::string& given, const Candidates& candidates, NameMatch& match, Faults& faults) const;

  std::string holder_;
  const NameRules& rules_;
  mutable Renamer rename_;
  std::map<std::string, SchemeClues> clues_;
  std::set<std::string> other_models_;
  std::unordered_set<std::string> other_main_names_;  // The names of a checkpoint's main model, if that is not chosen.
  mutable std::set<std::string> matched_globs_;
  std::deque<Known> known_;
  Index exact_;
  Index unwrapped_;
};

}  // namespace pt2kit
