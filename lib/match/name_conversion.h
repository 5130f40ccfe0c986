#pragma once

#include <deque>

#include "lib/match/source_items.h"

namespace pt2kit {

/// The tensors and factors that a conversion has cut or joined, which its items refer to.
struct ConvertedValues {
  std::deque<NamedTensor> tensors;
  std::deque<LoraPair> pairs;
};

/// Brings a source's items into the names and layout of a target, where the two differ as transformers' own conversion
/// makes them differ. Either side may be as it is saved or as it is loaded. A config of either side names the model's
/// class, and with no config nothing is converted.
std::vector<SourceItem> converted_items(std::vector<SourceItem> items, const TensorSet& source,
                                        const NameMatcher& target, ConvertedValues& values, Faults& faults,
                                        std::vector<std::string>& notes);

/// `NameMatcher::match` for items that may be converted.
std::vector<NameMatch> match_items(const std::vector<SourceItem>& items, const NameMatcher& target, Faults& faults,
                                   std::vector<std::string>& notes);

}  // namespace pt2kit
