#pragma once

#include "lib/channel/parts/part_description.h"
#include "lib/edit/value_reader.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// A slice of one of the channel's tensors, and the new values that this rank has for it.
struct Share {
  ShareKey key;
  ValueReader values;  // The values have the shape of the key's region, and are read in the channel's dtype.
  Outcome* outcome;
  WeightId id = {};  // A share of a source that is stored afresh has no id.
  /// The global scale that the values were encoded with. Only one rank has a share of the scale itself.
  std::shared_ptr<GlobalScale> global_scale = {};
};

/// The weights of a target that are one tensor. A part names each tensor by its first weight.
class StoredTensors {
 public:
  explicit StoredTensors(const Target& target);

  /// Each tensor that has values, by its first weight, with the labels of its other weights.
  const std::map<WeightId, std::vector<std::string>>& all() const { return tied_; }
  WeightId first_of(WeightId id) const { return first_.contains(id) ? first_.at(id) : id; }

 private:
  std::map<WeightId, WeightId> first_;
  std::map<WeightId, std::vector<std::string>> tied_;
};

/// The slices of a plan's changes whose new values this rank holds. A quantized weight gives a share of each of its
/// parts. Refuses a change that no rank could make from its own slices.
std::vector<Share> shares_of(const Plan& plan, const StoredTensors& tensors);
/// The slices that this rank holds of some tensors that are stored afresh.
std::vector<Share> shares_of(const std::vector<OutputTensor>& tensors);

}  // namespace pt2kit
