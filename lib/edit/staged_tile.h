#pragma once

#include <atomic>
#include <map>

#include "gpu/memory_space.h"
#include "lib/edit/change_meter.h"
#include "lib/edit/step_block.h"

namespace pt2kit {

/// The tiles that one delta stages in one memory space. Any thread may add a tile.
class StagedTiles {
 public:
  StagedTiles(MemorySpace& space, uint64_t expected_bytes) : space_(space), staging_(space, expected_bytes) {}

  /// Plans the commit. Call it once, when every tile has finished. This object must outlive the result.
  std::unique_ptr<Commit> plan_commit() { return space_.plan_commit(std::move(writes_), staging_); }
  uint64_t bytes_to_write() const { return bytes_to_write_; }
  uint64_t spilled_bytes() const { return staging_.spilled_bytes(); }

 private:
  friend class StagedTile;

  struct SharedFloats {
    std::mutex uploading;
    const float* values = nullptr;
  };

  MemorySpace& space_;
  Staging staging_;
  std::mutex mutex_;
  std::map<const Tensor*, SharedFloats> shared_floats_;
  Writes writes_;
  uint64_t bytes_to_write_ = 0;
};

/// What a delta does to the memory checksum of one storage.
struct ChecksumUpdate {
  /// Whether every byte of the storage is replaced. `sum` is then the new checksum, and otherwise its change.
  bool is_new = false;
  std::atomic<uint64_t> sum = 0;

  Summed summed() const { return is_new ? Summed::packed : Summed::change; }
};

/// The next values of one tile of a live tensor, made in the memory space where the tensor lies. Edits change a staged
/// tile in turn, and the tensor stays as it is. The commit gets either a list of the positions that change, or the
/// whole tile.
class StagedTile {
 public:
  /// `range` is at most `Stream::kLargestTile` bytes of a tensor. `live` is all of that tensor, or with a `box` just
  /// that part of it. The box and `checksum` must live until the space has finished.
  StagedTile(StagedTiles& set, const DeviceView& live, const Box* box, Range range, ChecksumUpdate& checksum);

  const Box* box() const { return box_; }
  /// Whether the box lacks some of the range. The tile is then the box's own elements, with no gaps between them.
  bool is_partial() const { return held_.count != range_.count; }

  /// `make` turns a host buffer of the whole range into the new values. If `make` needs the present values, they are
  /// copied to the buffer first, with zeros for the elements that the box lacks.
  void make_on_host(bool needs_present_values, const Stream::Producer& make);
  /// Replaces the tile with the same range of `source`, cast. The staged tile must not be partial.
  void replace(const Tensor& source, const Stream::Report<CastTally>& report);
  /// Replaces the `count` elements of some runs that lie in the tile. `ids` ascend, and each run reaches into the tile.
  /// `tile_start` is where the tile begins among the elements that the runs count.
  void scatter(std::span<const int64_t> ids, int64_t run_length, int64_t tile_start, int64_t count,
               const Stream::Producer& produce);
  /// Takes the steps of each chunk that has the hash of its base. It reads the whole tile.
  void take_checked_steps(std::span<const TileChunk> chunks, const Stream::Report<StepTally>& report);
  /// Takes steps, and reads only the words that they are for.
  void take_steps(std::span<const TileChunk> chunks, const Stream::Report<StepTally>& report);
  /// Adds `scale * left @ right`. `right` is sent once for all tiles, and must live as long as they are staged.
  void add_product(const Tensor& left, const Tensor& right, float scale, const Stream::Report<MergeTally>& report);

  /// Says how many edits will change the tile. If there is a `meter`, `finish` tells it how far the tile moves. Call
  /// this before any edit.
  void begin(size_t edit_count, ChangeMeter* meter);

  /// The steps from the tile's values back to the live ones. Call it instead of `finish`, for a tile of whole chunks.
  std::vector<ComparedChunk> compare_with_live();
  void wait() { stream_->wait(); }
  /// Adds the tile's writes to the set.
  void finish();

 private:
  /// Packed words and their positions, counted from the start of the tile.
  struct List {
    std::byte* packed = nullptr;
    int64_t count = 0;
    Positions positions = {};
    bool is_summed = false;  // Whether the list's change is in the memory checksum already.
  };

  uint64_t tile_bytes() const { return bytes_of(held_.count, dtype_); }
  List whole(std::byte* packed) const { return {packed, held_.count * components_}; }
  Move in_live(const List& list) const;
  Move in_values(const List& list) const;

  /// The memory in which the tile is worked on. It may have any content.
  std::byte* room();
  /// That memory, holding the values as the edits so far have left them.
  std::byte* values();
  /// Call it before an edit adds lists. If an earlier edit has lists, both may list the same position.
  void expect_lists();
  std::byte* send_steps(const StepBlock& block);
  void step_in_live(List& list, const Stream::Report<StepTally>& report);
  void measure_lists();
  void update_checksum();
  const float* upload_floats(const Tensor& tensor, Range range);
  const float* shared_floats(const Tensor& tensor);

  StagedTiles& set_;
  std::shared_ptr<Stream> stream_;
  DType dtype_;
  int64_t components_;  // The words in an element.
  const Box* box_;
  Range range_;
  Range held_;  // The elements of the live view that lie in the range.
  ChecksumUpdate& checksum_;
  Move live_;  // This move has the base, the view and the tile's origin.
  std::byte* values_ = nullptr;
  bool values_are_staged_ = false;
  bool has_one_edit_ = false;
  bool is_whole_ = false;
  bool may_lists_meet_ = false;
  /// The lists lie in staging. They hold every position that changes, unless the tile is kept whole.
  std::vector<List> lists_;
  uint64_t step_list_bytes_ = 0;
  ChangeMeter* meter_ = nullptr;
};

}  // namespace pt2kit
