#pragma once

#include "formats/channel/snapshot.h"
#include "formats/checkpoint/safetensors.h"
#include "formats/numeric/distance.h"
#include "lib/extract/output_tensor.h"

namespace pt2kit {

/// The slice of one of the channel's tensors that a rank writes.
struct ShareKey {
  std::string name;
  /// The shape in which the region lies. It has the tensor's count, and for scales it may have more dimensions.
  Shape whole;
  Region region;

  auto operator<=>(const ShareKey&) const = default;
};

/// All that a rank tells the committer. It is never stored, so all ranks must run the same release.
struct PartDescription {
  /// How far the rank's slices of one weight moved.
  struct Moved {
    Distance distance;
    double least_squares = 0;
  };

  std::string channel;  // The channel's identity.
  /// The entry whose tensors the part has. The number is 0 if the part has the source's own names and shapes.
  uint64_t base = 0;
  std::string base_hash;

  std::optional<StoredObject> delta;
  std::optional<Snapshot::Member> snapshot;
  /// Each share, with its offset in the snapshot's part.
  std::map<ShareKey, uint64_t> shares;
  uint64_t values_changed = 0;
  std::map<std::string, Moved> moved;  // This is measured only for `max_change`.

  /// The channel's tensors that the source need not give, such as those that `exclude` names.
  std::vector<std::string> spared;
  MergedAdapters adapters;

  // The next members are for a part with no base.
  std::vector<SafetensorsItem> tensors;
  Metadata metadata;
  std::string cast;  // The dtype that floats were cast to, if they were.

  static PartDescription parse(const std::string& text);
  std::string text() const;
};

}  // namespace pt2kit
