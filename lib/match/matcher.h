#pragma once

#include <deque>

#include "lib/match/ignored_tensors.h"
#include "lib/match/name_conversion.h"
#include "lib/match/ties.h"

namespace pt2kit {

/// A weight of the target, and the item of a source that gives it values.
struct Match {
  WeightId id;
  const SourceItem* item = nullptr;
  /// The quantized weights that the item gives floats for. Empty if the item is for the stored tensor itself.
  std::span<const QuantizedIndex::Entry* const> quantized = {};
  /// Whether the item has the name of another weight, which this weight is tied to.
  bool is_through_tie = false;
};

/// An item that no weight takes.
struct UnusedItem {
  const SourceItem* item = nullptr;
  std::string renamed;
};

/// One source, with the weight that each of its items is for.
struct MatchedSource {
  DeltaFile file;
  std::vector<SourceItem> items = {};
  ConvertedValues converted = {};
  std::map<WeightId, Match> matches = {};
  std::vector<UnusedItem> unused = {};
  /// Whether `--only` or `--exclude` left out an item that a weight would have taken.
  bool leaves_part_out = false;
  std::optional<ScaleFinder> scales = {};
};

/// Matches sources to the weights of a target. Filling, patching, packing and publishing all go through it, so names,
/// maps, ties and quantized weights mean the same to each.
class Matcher {
 public:
  /// Whether a weight counts as given when a source has some of its values, or only when a source has all of them.
  enum class Given : uint8_t { in_part, in_full };

  /// All arguments must outlive the matcher. Anything that does not fit goes to `faults`. `has_bystanders` says that
  /// the target has other models, which a source's names may be meant for.
  Matcher(const LogicalWeights& logical, const std::vector<size_t>& models, bool has_bystanders, const NameRules& rules,
          InputFiles& files, Faults& faults, ChangeReport& report);

  /// The result lives as long as the matcher.
  const MatchedSource& match(DeltaFile file);

  /// Warns of each rule that no source had a use for, since it is probably mistyped. Call it after the last source.
  void warn_of_idle_rules() const;

  /// The parameters and persistent buffers that none of `sources` gives values for.
  std::vector<WeightId> left_out(std::span<const MatchedSource* const> sources, Given given) const;
  /// Whether `--only` and `--exclude` choose a weight.
  bool is_selected(WeightId id) const;

  const LogicalWeights& logical() const { return logical_; }
  const std::vector<size_t>& models() const { return models_; }
  const NameMatcher& names() const { return names_; }
  const Ties& ties() const { return ties_; }
  /// Every source so far, in order.
  const std::vector<const MatchedSource*>& sources() const { return sources_; }

 private:
  void apply_map(DeltaFile& file);
  void match_names(MatchedSource& source);
  const IgnoredTensors& ignored_by_target() const;
  void drop_ignored(MatchedSource& source) const;
  std::set<const SourceItem*> drop_repeats(MatchedSource& source);
  void check_ties_stay_whole(const MatchedSource& source, const std::set<const SourceItem*>& repeated);
  std::optional<std::pair<WeightId, WeightId>> half_given_head(const MatchedSource& source) const;
  /// Whether a source gives one weight and not another, which the target stores apart with equal values.
  bool is_copy_left_behind(const MatchedSource& source, WeightId given, WeightId lacking) const;
  void follow_declared_ties(const MatchedSource& source, std::map<WeightId, Match>& passed) const;
  void follow_ties(MatchedSource& source) const;
  void find_quantized_takers(MatchedSource& source) const;
  void check_non_tensors(const TensorSet& set);
  void check_configs(const TensorSet& set);

  const LogicalWeights& logical_;
  const Target& target_;
  const std::vector<size_t>& models_;
  bool has_bystanders_;
  const NameRules& rules_;
  InputFiles& files_;
  Faults& faults_;
  ChangeReport& report_;
  NameMatcher names_;
  Ties ties_;
  mutable std::optional<IgnoredTensors> ignored_;
  std::deque<MatchedSource> kept_;
  std::vector<const MatchedSource*> sources_;
  std::set<WeightId> skipped_;  // The weights that a glob on a source's name has skipped.
};

}  // namespace pt2kit
