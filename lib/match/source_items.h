#pragma once

#include "lib/match/name_matcher.h"
#include "lib/open/delta_file.h"

namespace pt2kit {

/// What a source says of one name: whole values, some rows or elements, packed steps, or a LoRA's factors.
struct SourceItem {
  std::string name;
  Form form = Form::whole;
  DType dtype = DType::uint8;
  Shape shape;
  uint64_t elements = 0;
  bool optional = false;                // It is no fault if the target lacks this name.
  const NamedTensor* values = nullptr;  // The values are null for packed steps and for a LoRA.
  const NamedTensor* ids = nullptr;
  const PackedTensor* packed = nullptr;
  const LoraPair* pair = nullptr;
  /// The weight that transformers' conversion leads to, if the item's own name does not.
  const NameMatcher::Known* converted = nullptr;

  /// Whether the item sets or checks every value of its weight.
  bool covers_all() const { return form == Form::whole || (form == Form::packed && packed->is_checked_whole()); }
};

/// The items refer to `source`. `names` tells a weight that is called `NAME.values` from half of a row delta.
std::vector<SourceItem> source_items(const DeltaFile& source, const NameMatcher& names);

/// The item refers to `values`.
SourceItem whole_item(const NamedTensor& values);
/// The item refers to `pair`.
SourceItem lora_item(const LoraPair& pair);

/// The tensors that hold what an item does. Two items with equal tensors do the same.
std::vector<Tensor> tensors_of(const SourceItem& item, const DeltaFile& source);

/// Whether a name ends as one half of `NAME.rows` or `NAME.indices` with `NAME.values`.
bool looks_like_half_of_pair(const std::string& name);

/// A name with its numbers hidden: "layers.#.mlp.weight." for "layers.12.mlp.weight".
std::string without_numbers(const std::string& name);

}  // namespace pt2kit
