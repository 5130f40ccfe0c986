#pragma once

#include "formats/packed/packed_delta.h"
#include "formats/packed/steps.h"
#include "lib/edit/edit.h"

namespace pt2kit {

struct TileChunk;

/// One tensor of a packed delta. Every file, live model and copy takes a packed delta's steps through this edit.
class PackedEdit final : public Edit {
 public:
  /// What `apply` does about values that are not the delta's base.
  enum class OnMisfit : uint8_t {
    count,  // The tally records the misfit, and the plan is judged by the tally.
    fail,   // The values are a channel's own, so the channel is damaged.
  };

  PackedEdit(std::shared_ptr<const PackedDelta> delta, const PackedTensor& tensor,
             OnMisfit on_misfit = OnMisfit::count);

  const PackedDelta& delta() const { return *delta_; }
  const PackedTensor& tensor() const { return tensor_; }

  void apply(Range range, std::byte* values, EditTally& tally) const override;
  void apply_to(StagedTile& staged, Range range, Outcome& outcome) const override;
  void apply_to_partial(StagedTile& staged, Range range, Outcome& outcome) const override;
  std::shared_ptr<const Edit> follow_hashes(const ChunkHashes& before, ChunkHashes& after) const override;
  bool wants_whole_chunks() const override { return tensor_.is_checked_whole(); }
  bool is_repeatable() const override { return false; }
  std::optional<std::vector<Range>> touched(int64_t gap) const override;
  bool same_as(const Edit& other) const override;

 private:
  /// The chunks in a range that the edit checks or changes.
  std::vector<PackedChunk> chunks_in(Range range) const;
  uint64_t digest_factor(const PackedChunk& chunk) const;
  bool lies_within(const PackedChunk& chunk, Range range) const;
  EditTally tally_of(const StepTally& steps) const;

  void apply_with_hashes(const PackedChunk& chunk, Range range, std::byte* values, EditTally& tally) const;
  void apply_changes(const PackedChunk& chunk, Range range, std::byte* values, EditTally& tally) const;
  const DecodedChunk& decode_for_parts(const PackedChunk& chunk) const;
  /// Whether a chunk that a slice holds in part should take its steps.
  bool check_by_known_hash(const PackedChunk& chunk, EditTally& tally) const;

  std::shared_ptr<const PackedDelta> delta_;
  const PackedTensor& tensor_;
  OnMisfit on_misfit_;
  uint64_t serial_;
  ChunkHashes known_hashes_;
};

}  // namespace pt2kit
