#pragma once

#include "formats/channel/channel.h"
#include "formats/packed/packed_delta.h"
#include "formats/support/job.h"
#include "formats/target/target.h"

namespace pt2kit {

/// Brings the bytes that stand for opaque weights into memory, so that they outlast the files.
void read_opaque_weights(Target& target);

/// A version's weights in the host's memory. The copy refers to no file or store.
class WeightCopy {
 public:
  WeightCopy(const Target& version, Job& job);

  const Target& target() const { return target_; }
  /// Applies a delta of the channel. If this fails, the copy must be dropped.
  void advance(const std::shared_ptr<const PackedDelta>& delta, const Job& job);
  /// Says which entry's values the copy now holds.
  void record(const Channel& channel, const LogEntry& entry);
  /// Whether the copy's configs may differ from those of an entry.
  bool has_other_files_than(const LogEntry& entry) const { return files_at_ != entry.files_at; }
  /// Takes the configs of the version that the copy holds.
  void take_configs(const Target& version, const LogEntry& entry);
  /// Makes another version of the same channel read the copy's values instead of its own.
  void lend_values_to(Target& version) const;

 private:
  Target target_;
  std::optional<uint64_t> files_at_;
};

}  // namespace pt2kit
