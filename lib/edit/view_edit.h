#pragma once

#include "formats/io/bytes.h"
#include "formats/tensor/dtype.h"
#include "lib/edit/edit.h"

namespace pt2kit {

/// An edit aimed at one view of a storage.
struct ViewEdit {
  DType dtype = DType::uint8;
  Layout layout;
  /// The delta that the edit came from. Edits of one pass must agree, and a later pass overrides an earlier one.
  size_t pass = 0;
  std::shared_ptr<const Edit> edit;
  Outcome* outcome = nullptr;  // The outcome is null if nobody asks what the edit meets.
  bool counted = true;         // False for a weight's second view, whose values the first one counts.

  void apply(Range range, std::byte* values) const;
  /// Counts a conflict unless `values`, which the edit has been applied to, still hold what the edit put there.
  /// `before` has the values as the edit's pass found them, and is read only for an edit that cannot be repeated.
  void check_still_holds(Range range, const std::byte* before, const std::byte* values) const;
};

/// All the edits of one view, in order of pass.
struct ViewEdits {
  DType dtype = DType::uint8;
  Layout layout;
  std::vector<ViewEdit> edits;

  uint64_t begin_byte() const { return bytes_of(layout.offset, dtype); }
  uint64_t end_byte() const { return bytes_of(layout.extent(), dtype); }
  bool needs_present_values() const;
  bool wants_whole_chunks() const;
  /// The meter that measures how far the view moves, or null if nobody asks.
  ChangeMeter* meter() const;
  /// Whether tied names give values in one pass that must be compared, which only the host does.
  bool has_values_to_compare() const;
  void apply(Range range, std::byte* values) const;
  void apply_to(StagedTile& staged, Range range) const;
  /// The view's new values, if one edit replaces them all. Otherwise null.
  const ValueReader* replacement() const;
  /// Counts and measures a range as `apply` would, for a caller who has read the replacement itself.
  void account_for(Range range, const std::byte* before, const std::byte* after, const CastTally& tally) const;
  /// The sorted ranges that any edit may change. No range reaches across a multiple of `longest`.
  std::vector<Range> touched(int64_t gap, int64_t longest) const;
};

using StorageEdits = std::map<size_t, std::vector<ViewEdit>>;

/// Returns the edits without their outcomes, so that running them counts nothing.
std::vector<ViewEdit> uncounted(std::vector<ViewEdit> edits);

/// Groups edits by view, sorted by where the views begin. Edits of tied names that say the same are applied once.
std::vector<ViewEdits> group_by_view(std::vector<ViewEdit> edits);

/// Whether some byte might belong to two views, or twice to one.
bool may_overlap(const std::vector<ViewEdits>& views);

/// Applies edits to views of any layout in a temporary copy of the storage. It is the slow way that always works.
Bytes edit_in_copy(const Bytes& base, const std::vector<ViewEdits>& views);

}  // namespace pt2kit
