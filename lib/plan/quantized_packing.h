#pragma once

#include "lib/edit/target_rules.h"
#include "lib/match/tensor_pairs.h"
#include "lib/plan/packing.h"

namespace pt2kit {

/// Packs the change between two sides' floats as one of the codes and scales of a target's quantized weights.
class QuantizedPacker {
 public:
  using Entry = QuantizedIndex::Entry;

  QuantizedPacker(Packing& packing, const TargetRules& old_rules, const TargetRules& new_rules,
                  const std::string& recipe)
      : packing_(packing),
        old_rules_(old_rules),
        new_rules_(new_rules),
        target_(new_rules.logical().target()),
        recipe_(chosen_recipe(recipe)) {}

  /// Fails with the reason if the weight cannot take the pair.
  void add(const Entry& entry, const TensorPair& pair);
  bool has(const Entry& entry) const { return added_.contains(&entry); }
  /// Adds the buffers of the tables.
  void finish();

 private:
  struct Table {
    int64_t offset;
    Tensor before;
    Tensor after;
  };

  Codes encode_side(Quantization& quantization, const NamedTensor& side,
                    std::optional<Unquantized::Previous> previous) const;
  void add_part(WeightId id, const Tensor& before, const Tensor& after);

  Packing& packing_;
  const TargetRules& old_rules_;
  const TargetRules& new_rules_;
  const Target& target_;
  std::optional<Recipe> recipe_;
  std::set<const Entry*> added_;
  std::set<WeightId> parts_;
  std::map<WeightId, std::vector<Table>> tables_;
};

}  // namespace pt2kit
