#pragma once

#include <map>
#include <set>

#include "lib/logical/logical_weights.h"
#include "lib/match/name_matcher.h"

namespace pt2kit {

/// Groups of weights that are one tensor each.
class TieGroups {
 public:
  void join(WeightId a, WeightId b);
  bool is_tied(WeightId id) const { return groups_.contains(id); }
  /// The weight and all that a chain of ties reaches from it, in order.
  std::vector<WeightId> group_of(WeightId id) const;
  WeightId first_of(WeightId id) const { return is_tied(id) ? *groups_.at(id)->begin() : id; }

 private:
  using Group = std::shared_ptr<std::set<WeightId>>;

  Group ensure_group(WeightId id);

  std::map<WeightId, Group> groups_;
};

/// An embedding that a checkpoint's config ties to the output layer.
struct TiedHead {
  WeightId embedding;
  std::optional<WeightId> head;  // The head is empty if the checkpoint stores the tie once, as it usually does.
};

/// The ties of a target that something states. Finding them reads no values.
struct Ties {
  /// The ties of `--tie` alone.
  TieGroups named;
  /// All ties: the named ties, the names that share their elements, and the placeholders that the graph shows to be
  /// tied.
  TieGroups all;
  std::optional<TiedHead> configured;
  /// The stored names of each tensor that the class in a checkpoint's config ties, starting with the name that it
  /// saves.
  std::vector<std::vector<WeightId>> declared = {};
};

Ties find_ties(const LogicalWeights& logical, const std::vector<size_t>& models, const NameMatcher& names,
               const NameRules& rules);

/// The target's embedding and head, if the config in a source's folder says that the source ties them.
std::optional<TiedHead> find_stated_tie(const LogicalWeights& logical, const std::vector<size_t>& models,
                                        const TensorSet& source);

/// Whether two weights are the very same elements of one storage.
bool share_elements(const Target& target, WeightId a, WeightId b);

/// Whether a name is one that transformers gives to an output layer.
bool is_named_as_head(const std::string& name);

/// Refuses `--tie` for a command that changes no target, and so takes its ties from the files.
void refuse_named_ties(const NameRules& rules);

inline constexpr const char* kUntieAdvice =
    "Merge the adapter into a model whose weights are not tied, and save or export that.";

}  // namespace pt2kit
