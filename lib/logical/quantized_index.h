#pragma once

#include <map>
#include <span>
#include "formats/target/target.h"
#include "lib/logical/quantized_weight.h"

namespace pt2kit {

/// A target's quantized weights. Each gets an added float32 weight for its values, after the model's own weights. The
/// added weight has no view, and is not among the target's tensors.
class QuantizedIndex {
 public:
  struct Entry {
    std::shared_ptr<const QuantizedWeight> weight;
    WeightId floats;
    std::vector<WeightId> parts;
    /// The weights that engines fuse with this one and that have a global scale, and this one among them.
    std::vector<const Entry*> fused = {};

    /// The stored tensor for a role that the weight has.
    WeightId id_of(QuantizedPart::Role role) const {
      return parts.at(static_cast<size_t>(weight->part(role) - weight->parts.data()));
    }
  };

  /// `target` must outlive the index.
  explicit QuantizedIndex(const Target& target);

  /// The target, with a float32 weight added for each quantized weight.
  const Target& target() const { return extended_ ? *extended_ : stored_; }
  const std::deque<Entry>& entries() const { return entries_; }
  /// The names of the quantized weights that no stored tensor shares.
  const std::map<std::pair<size_t, std::string>, WeightId>& new_names() const { return new_names_; }
  /// The tensors of some models, and the quantized weights that have names of their own.
  std::vector<WeightId> named_ids(const std::vector<size_t>& models) const;
  /// The quantized weights that must be encoded again when `id` gets new floats.
  std::span<const Entry* const> named_by(WeightId id) const;
  /// A quantized weight that `id` is a part of. Null if there is none.
  const Entry* holder_of(WeightId id) const { return holders_.contains(id) ? holders_.at(id) : nullptr; }
  bool is_accessory(WeightId id) const { return accessories_.contains(id); }
  /// A quantized weight that the accessory `id` serves.
  const QuantizedWeight& served_by(WeightId id) const { return *accessories_.at(id); }

 private:
  void add_model(size_t model);

  const Target& stored_;
  std::optional<Target> extended_;
  std::deque<Entry> entries_;
  std::map<std::pair<size_t, std::string>, WeightId> new_names_;
  std::map<WeightId, std::vector<const Entry*>> named_;
  std::map<WeightId, const Entry*> holders_;
  std::map<WeightId, const QuantizedWeight*> accessories_;
};

}  // namespace pt2kit
