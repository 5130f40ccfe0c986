#pragma once

#include <deque>
#include "lib/edit/target_rules.h"
#include "lib/logical/logical_weights.h"
#include "lib/match/name_matcher.h"
#include "lib/match/suggestions.h"
#include "lib/plan/plan.h"
#include "pt2kit/materialize.h"

namespace pt2kit {

/// Values on offer for one weight.
struct Offer {
  size_t source = 0;  // Counted from 1, and 0 for the target itself. A later source wins.
  std::string file;
  NamedTensor values;
  const ScaleFinder* scales = nullptr;
  /// The version of the archive that its file was taken from, if it says.
  std::optional<std::string> version = {};
  /// Set if the values are floats for a quantized weight, and are on offer for this part of it.
  std::optional<WeightId> part = {};
};

/// What the sources of `--weights` have for the weights of a plan.
class Offers {
 public:
  Offers(Operation& operation, Plan& plan, const LogicalWeights& logical, const NameMatcher& matcher,
         const MaterializeOptions& options, Faults& faults);

  /// The last source's offer under the weight's own name, if any.
  const Offer* named(WeightId id) const;
  /// The last source's offer for any of a tensor's names, or else the values that the target has for one.
  std::optional<Offer> best_for(const std::vector<WeightId>& names) const;
  const SourceNames& names() const { return names_; }
  /// The last source's floats for each quantized weight.
  const std::map<WeightId, std::pair<const QuantizedIndex::Entry*, Offer>>& quantized() const { return quantized_; }
  /// The rules without the ties of quantized weights. Those have passed their offers on, and share no bytes.
  const NameRules& plain_ties() const { return plain_ties_; }

 private:
  void take(const TensorSet& source, const NameMatcher& matcher, Faults& faults);

  void offer(WeightId id, const Offer& offer, const std::set<WeightId>& given);

  Plan& plan_;
  const LogicalWeights& logical_;
  NameRules plain_ties_;
  std::multimap<WeightId, WeightId> quantized_ties_;
  std::map<WeightId, std::pair<const QuantizedIndex::Entry*, Offer>> quantized_;
  std::deque<TensorSet> sources_;
  std::deque<ScaleFinder> scales_;  // Of each source.
  std::map<WeightId, Offer> offers_;
  SourceNames names_;
};

}  // namespace pt2kit
