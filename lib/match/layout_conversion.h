#pragma once

#include "formats/transformers/load_rules.h"
#include "lib/match/name_conversion.h"

namespace pt2kit {

/// An item of a source, and how it lies in one tensor of the loaded model.
struct LoadedItem {
  const SourceItem* item = nullptr;
  const LoadedName* loaded = nullptr;
  size_t chunk = 0;  // Which of the item's names the tensor has.
};

/// The items that a source has for one tensor of the loaded model.
using LoadedItems = std::span<const LoadedItem>;

/// Makes the item for a weight whose layout is not the source's. `weight` is how the weight lies in the loaded model,
/// and `items` has an entry for each of its names. It refuses if the items do not give the weight.
SourceItem item_in_layout(const LoadedName& weight, const Shape& shape, std::span<const LoadedItems> items,
                          ConvertedValues& values);

}  // namespace pt2kit
