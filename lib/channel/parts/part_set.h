#pragma once

#include "lib/channel/parts/shares.h"
#include "lib/channel/snapshot_writer.h"

namespace pt2kit {

/// The parts of one version, as their ranks describe them.
class PartSet {
 public:
  /// Fails unless all parts were made for one version of one channel.
  explicit PartSet(const std::vector<std::string>& descriptions);

  const PartDescription& first() const { return parts_[0]; }
  /// Whether the version has the source's own names and shapes.
  bool is_fresh() const { return first().base == 0; }
  bool has_deltas() const;
  bool has_snapshots() const;
  bool spares_tensors() const { return !spared_.empty(); }
  uint64_t values_changed() const;
  uint64_t bytes() const;
  MergedAdapters adapters() const;

  /// Fails unless the channel has every object of the parts.
  void check_stored(const Channel* channel) const;
  /// Refuses parts that do not cover each of the channel's tensors exactly once.
  void check_cover(const Target& target, const StoredTensors& tensors) const;
  void check_change(const Target& target, double limit, std::vector<std::string>& notes) const;

  /// The packed deltas of the parts.
  std::vector<StoredObject> deltas() const;
  /// Returns what an entry names as its delta. For several parts it stores a list of them.
  StoredObject write_delta(Batch& batch) const;
  /// The tensors of a fresh version. Refuses parts that disagree on them, or do not cover each exactly once.
  std::vector<SafetensorsItem> fresh_tensors() const;
  /// The one file of a fresh version's weights.
  SnapshotFile fresh_file(std::string name, Job& job) const;
  /// A file that has these tensors after its header.
  SnapshotFile assembled_file(std::string name, const Bytes& header, const std::vector<SafetensorsItem>& tensors,
                              Job& job) const;

 private:
  /// All slices of one tensor.
  struct Sliced {
    Shape whole;
    std::vector<AssembledTensor::Slice> slices;
  };

  void check_covers(const std::string& name, const Shape& shape, Faults& faults) const;
  Metadata fresh_metadata() const;

  std::vector<PartDescription> parts_;
  std::map<std::string, Sliced> by_name_;
  std::set<std::string> spared_;
  std::shared_ptr<std::vector<Snapshot::Member>> snapshots_ = std::make_shared<std::vector<Snapshot::Member>>();
};

}  // namespace pt2kit
