#pragma once

#include <unordered_map>

#include "formats/packed/packed_delta.h"
#include "gpu/stream.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Compares the chunks of a range, which is at most `Stream::kLargestTile` bytes. Any thread may call it.
using TileComparer = std::function<std::vector<ComparedChunk>(Range)>;

/// The tensors of a packed delta that is being made.
struct Packing {
  /// One tensor's values before and after, in the dtype that the delta is for.
  struct Subject {
    Tensor before;
    Tensor after;
    /// A server's cache holds anything, so an unchanged cache is no part of the delta's base.
    bool is_cache = false;
    /// The edits that make `after` from `before`, if no others do. They say which ranges need be compared.
    const ViewEdits* edits = nullptr;
    /// If this is set, it compares the two sides where they lie, and neither tensor is read.
    TileComparer comparer = {};
    /// If this is set, the two sides and the edits are only this box of the tensor, and count its own elements.
    std::optional<Box> box = {};
  };

  /// Adds a tensor. A name that is tied to an earlier name on both sides is only listed with that earlier name.
  void add(const std::string& name, Subject subject);

  BaseCheck check = BaseCheck::hashes;
  /// Ranges that may change and lie nearer than this are compared as one.
  uint64_t gap_bytes = 4096;
  /// Whether packing also writes the new values over the old ones, which must all lie in the host's memory.
  bool updates_before = false;

  std::vector<PackedTensor> tensors = {};
  std::vector<Subject> subjects = {};  // There is a subject for each of `tensors`.
  std::unordered_map<std::string, size_t> by_values = {};
  uint64_t weight_bytes = 0;
  std::vector<FileChange> files = {};
};

/// What a plan does to some weights. Packing it runs the plan's edits, so the plan can then be judged. `name_of` gives
/// the name under which the delta lists each weight.
Packing packing_of(const Plan& plan, const std::vector<WeightId>& ids,
                   const std::function<std::string(WeightId)>& name_of);

/// The weights that a plan edits, and the weights that overlap those: every weight whose bytes may change.
std::vector<WeightId> weights_to_pack(const Plan& plan);

}  // namespace pt2kit
