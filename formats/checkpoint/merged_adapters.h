#pragma once

#include <string>
#include <vector>

#include "formats/io/json.h"

namespace pt2kit {

/// The adapters that have been merged into some weights. A LoRA is added to the present values, so only this record
/// keeps a retry from adding it twice.
struct MergedAdapters {
  /// A hash of each adapter, after "MODEL:" if the archive holds several models.
  std::vector<std::string> hashes;
  /// Whether the weights have changed in another way since, so that they may no longer hold those adapters whole.
  bool changed_since = false;

  bool empty() const { return hashes.empty(); }
  bool operator==(const MergedAdapters&) const = default;

  /// Null stands for an empty record.
  static MergedAdapters from(const Json& json) {
    MergedAdapters record;
    if (json.is_null()) return record;
    for (const Json& hash : to_array(json.at("merged"))) record.hashes.push_back(to_text(hash));
    record.changed_since = json.at("changed_since").get<bool>();
    return record;
  }
  Json json() const { return empty() ? Json() : Json{{"merged", hashes}, {"changed_since", changed_since}}; }
};

}  // namespace pt2kit
