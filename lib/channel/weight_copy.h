#pragma once

#include "formats/packed/packed_delta.h"
#include "formats/pt2/target.h"
#include "formats/support/job.h"

namespace pt2kit {

/// A version's weights in the host's memory. It refers to no file or store.
class WeightCopy {
 public:
  WeightCopy(const Target& version, Job& job);

  const Target& target() const { return target_; }
  /// Takes it to the version of these notes. If this fails, the copy must be dropped.
  void advance(const std::shared_ptr<const PackedDelta>& delta, const std::string& name, Notes notes, const Job& job);

 private:
  class Block;

  Target target_;
  std::vector<std::shared_ptr<Block>> blocks_;  // Of each storage.
};

}  // namespace pt2kit
