#pragma once

#include <string>
#include "formats/checkpoint/lora.h"
#include "lib/logical/logical_weights.h"
#include "lib/match/matcher.h"

namespace pt2kit {

/// Decides which way round an adapter's product goes into a square weight, whose shape cannot tell.
class AdapterLayers {
 public:
  AdapterLayers(const MatchedSource& adapter, const LogicalWeights& logical);

  /// Whether the weight is stored as inputs by outputs. Refuses where the evidence disagrees.
  bool is_square_transposed(const LoraPair& pair, WeightId id) const;

 private:
  bool are_square_experts_transposed(const LoraPair& pair, WeightId id) const;

  const LogicalWeights& logical_;
  bool config_says_transposed_;
  std::string contradiction_;  // A layer whose shape shows the opposite.
  bool has_conv1d_layers_ = false;
  /// Which way round the adapter takes fused experts, if some that are not square show it.
  std::optional<bool> are_experts_transposed_;
};

}  // namespace pt2kit
