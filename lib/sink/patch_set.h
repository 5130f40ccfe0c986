#pragma once

#include <deque>
#include <map>
#include "formats/journal/journal.h"
#include "formats/support/job.h"
#include "lib/edit/storage_plan.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// The writes of an update in place, held back until it commits. The patches that undo them go to a journal at once.
/// The size of both follows the number of values that change, and not the size of their tensors.
class PatchSet {
 public:
  /// Where a storage begins, in one of some numbered files.
  struct Position {
    uint32_t file = 0;
    uint64_t offset = 0;
  };
  using Locate = std::function<Position(const Storage&)>;

  explicit PatchSet(const Path& journal) : journal_(journal) {}

  /// Runs the plan's edits. Returns the value to xor each storage's CRC with.
  std::map<size_t, uint32_t> stage(const Plan& plan, const Locate& locate, Job& job);
  /// Replaces a few bytes.
  void add(Position position, std::string_view before, std::string_view after);

  bool changes(uint32_t file) const { return batches_.contains(file); }
  uint64_t size() const { return size_; }
  JournalWriter& journal() { return journal_; }
  /// Writes one file's patches, and does not sync. It allocates little, since a rollback for want of memory would fail
  /// too.
  void write(uint32_t number, const File& file, Job& job) const;

 private:
  /// Some patches, each after its offset and its length. A dense tile of a packed delta has none: its values are made
  /// again as they are written, since keeping them would take more room than the delta does.
  struct Batch {
    uint64_t offset = 0;  // The offset of the part of the file that the patches lie in.
    uint64_t size = 0;
    Bytes patches = {};
    StoragePlan::Tile tile = {};
  };

  JournalWriter journal_;
  std::deque<StoragePlan> contents_;
  std::map<uint32_t, std::vector<Batch>> batches_;
  uint64_t size_ = 0;
};

}  // namespace pt2kit
