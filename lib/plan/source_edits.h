#pragma once

#include "lib/plan/adapter_layers.h"
#include "lib/plan/target_rules.h"

namespace pt2kit {

/// Turns the items of one source into edits of the weights that they match.
class SourceEdits {
 public:
  /// Both arguments must outlive this object. The edits that it makes refer to neither.
  SourceEdits(const MatchedSource& source, const LogicalWeights& logical);

  /// Fails with the reason if the weight cannot take the item.
  std::shared_ptr<const Edit> edit_for(const SourceItem& item, WeightId id) const;
  /// The edit that adds a LoRA's product to float32 values, whatever the weight's dtype.
  std::shared_ptr<const Edit> exact_sum_for(const LoraPair& pair, WeightId id) const;

  const std::string& file() const { return source_.file.set.name; }
  const TargetRules& rules() const { return rules_; }

 private:
  std::shared_ptr<const Edit> scatter_edit(const SourceItem& item, WeightId id) const;
  std::shared_ptr<const Edit> packed_edit(const PackedTensor& tensor, WeightId id) const;
  std::shared_ptr<const Edit> lora_edit(const LoraPair& pair, WeightId id, DType dtype) const;

  const MatchedSource& source_;
  TargetRules rules_;
  std::optional<AdapterLayers> layers_;
};

}  // namespace pt2kit
