#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "formats/numeric/element.h"
#include "formats/tensor/layout.h"

namespace pt2kit {

/// The counts that an edit gathers while it runs. The run goes on past a fault, so that the refusal can count all
/// faults.
struct EditTally {
  CastTally cast = {};
  uint64_t conflicts = 0;  // Ranges in which two names gave one element different values.

  // The chunks that were found to be a packed delta's base, its result, and neither.
  uint64_t base_chunks = 0;
  uint64_t result_chunks = 0;
  uint64_t foreign_chunks = 0;
  /// The chunks that took steps without a check, because a slice holds only part of them.
  uint64_t unchecked_chunks = 0;
  /// How far the tensor's checksum moved, less how far the delta says that it moves. The base is right if this ends as
  /// 0.
  uint64_t checksum_error = 0;
  /// The digest of a tensor that belongs to a `HashGroup`.
  uint64_t digest = 0;
  uint64_t digested_chunks = 0;
  uint64_t erased = 0;

  void merge(const EditTally& other);
};

class ChangeMeter;

/// Gathers one edit's tallies from all threads.
class Outcome {
 public:
  void add(const EditTally& tally);
  /// Says that another edit does this one's work, as for a tied name.
  void defer_to(const Outcome* other) { deferred_ = other; }
  const EditTally& tally() const { return deferred_ != nullptr ? deferred_->tally_ : tally_; }

  /// The meter that learns how far the edit's tensor moves. It is null if nobody asks.
  std::shared_ptr<ChangeMeter> meter;

 private:
  std::mutex mutex_;
  EditTally tally_;
  const Outcome* deferred_ = nullptr;
};

class StagedTile;
struct ValueReader;

/// The hashes of the chunks that a slice holds only in part, by the chunk's index. A hash that is unknown is absent.
using ChunkHashes = std::map<int64_t, uint64_t>;

/// A change to one tensor, in terms of the tensor's row-major elements in its own dtype. An edit does not know where
/// the elements are kept, so every form of delta works on every layout and every sink. Threads may apply distinct
/// ranges at once.
class Edit {
 public:
  Edit() = default;
  Edit(const Edit&) = delete;
  Edit& operator=(const Edit&) = delete;
  virtual ~Edit() = default;

  /// Turns the present values of `range` into the new ones.
  virtual void apply(Range range, std::byte* values, EditTally& tally) const = 0;
  /// Applies the edit to a staged tile of `range` in any memory space. `outcome` is complete once that space has
  /// finished. Unless an edit knows a shorter way, its values are made on the host.
  virtual void apply_to(StagedTile& staged, Range range, Outcome& outcome) const;

  /// Like `apply_to`, for a staged tile that holds only some of `range`, as a slice of columns does. `PackedEdit` also
  /// uses it for a range that cuts a chunk.
  virtual void apply_to_partial(StagedTile& staged, Range range, Outcome& outcome) const {
    Edit::apply_to(staged, range, outcome);
  }
  /// Updates `after` for this edit, which finds the hashes `before`. Returns an edit that can check slices with those
  /// hashes, or null if this edit needs no hashes.
  virtual std::shared_ptr<const Edit> follow_hashes(const ChunkHashes& before, ChunkHashes& after) const;

  /// Whether a range should begin on a chunk and end on one, or at the end of the tensor.
  virtual bool wants_whole_chunks() const { return true; }
  /// Whether the edit never looks at the present values, which then need not be read.
  virtual bool overwrites_all() const { return false; }
  /// The edit's new values, if it does nothing but replace the whole tensor with them. Otherwise null.
  virtual const ValueReader* replacement() const { return nullptr; }
  /// What the edit met while it was made, which its runs do not count again.
  virtual EditTally tally_before_runs() const { return {}; }
  /// Whether applying the edit a second time changes nothing.
  virtual bool is_repeatable() const { return true; }
  /// The sorted ranges that the edit may change, joined across gaps of up to `gap` elements. An empty optional means
  /// the whole tensor.
  virtual std::optional<std::vector<Range>> touched(int64_t /*gap*/) const { return std::nullopt; }
  /// Whether the edit's values cost little once the other edits have run.
  virtual bool is_by_product() const { return false; }
  virtual bool same_as(const Edit& /*other*/) const { return false; }
  /// The same edit for a tensor with its dimensions reordered, or null if it needs row-major order.
  virtual std::shared_ptr<const Edit> permuted(const std::vector<size_t>& /*order*/) const { return nullptr; }
};

}  // namespace pt2kit
