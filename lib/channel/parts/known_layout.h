#pragma once

#include "formats/channel/channel.h"
#include "lib/channel/parts/shares.h"
#include "lib/open/operation.h"

namespace pt2kit {

/// The names, shapes and configs of a channel's tensors, with no hold on the store. They serve for every version that
/// has the same files.
///
/// Planning reads a few stored values, as to tell which range a quantizer used. The layout keeps those, so that the
/// next plan needs no store, and every rank decides alike whichever slices it holds.
class KnownLayout {
 public:
  /// Thrown by a read of values that the layout has not kept, if it has no version to read.
  struct Unknown : std::exception {};

  KnownLayout(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& entry);

  bool fits(const Channel& channel, const LogEntry& entry) const;
  Target& target() { return target_; }
  const StoredTensors& tensors() const { return tensors_; }

  /// Until the result is dropped, values that have not been kept are read from `version`.
  std::shared_ptr<void> read_from(std::function<const Target&()> version);

 private:
  struct Values;
  class KeptBytes;

  static Target detached(Target target, const std::shared_ptr<Values>& values);

  std::string channel_id_;
  uint64_t files_at_;
  std::shared_ptr<Values> values_;
  Target target_;
  StoredTensors tensors_;
};

}  // namespace pt2kit
