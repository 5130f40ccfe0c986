#pragma once

#include "lib/match/matcher.h"

namespace pt2kit {

/// The match that counts for a weight, and the source that it is from.
struct LatestMatch {
  size_t pass = 0;  // The number of the source, from 1.
  const MatchedSource* source = nullptr;
  const Match* match = nullptr;

  const NamedTensor& values() const { return *match->item->values; }
};

/// Decides among the sources that fill a target: for each weight, the last source that has it wins.
class FillSources {
 public:
  /// Construct this once the matcher has all the sources. Each source must hold only whole tensors.
  explicit FillSources(const Matcher& matcher);

  /// The last match of the weight's stored form under its own name. Null if there is none.
  const LatestMatch* own(WeightId id) const;
  /// The last match for any of a tensor's names. Null if there is none.
  const LatestMatch* latest(const std::vector<WeightId>& names) const;

  /// The last floats for each quantized weight.
  const std::map<WeightId, std::pair<const QuantizedIndex::Entry*, LatestMatch>>& quantized() const {
    return quantized_;
  }
  /// Whether a weight is a part of a quantized weight that gets floats.
  bool is_encoded(WeightId id) const { return encoded_parts_.contains(id); }

  /// The weights that are to be one tensor: the target's ties, and the placeholders that a source gives one tensor.
  TieGroups tensors() const;

  /// Adds a fault for each tie that only the graph shows, if the sources cast doubt on it.
  void check_traced_ties(Faults& faults) const;

 private:
  const Matcher& matcher_;
  const Target& target_;
  std::map<WeightId, LatestMatch> own_;
  std::map<WeightId, LatestMatch> latest_;  // This includes the matches that came through a tie.
  std::map<WeightId, std::pair<const QuantizedIndex::Entry*, LatestMatch>> quantized_;
  std::set<WeightId> encoded_parts_;
};

}  // namespace pt2kit
