#pragma once

#include "formats/packed/packed_delta.h"
#include "formats/pt2/target.h"
#include "formats/support/job.h"

namespace pt2kit {

/// A version's weights in the host's memory. It refers to no file or store.
class WeightCopy {
 public:
  /// A delta that was just made from the copy needs no check against it, which would read all of it again.
  enum class Origin : uint8_t { this_copy, channel };

  WeightCopy(const Target& version, Job& job);

  const Target& target() const { return target_; }
  /// Takes it to the version of these notes. If this fails, the copy must be dropped.
  void advance(const std::shared_ptr<const PackedDelta>& delta, Origin origin, const std::string& name, Notes notes,
               const Job& job);

 private:
  class Block;

  Target target_;
  std::vector<std::shared_ptr<Block>> blocks_;  // Of each storage.
};

}  // namespace pt2kit
