#include "lib/resident/live_squares.h"

#include <algorithm>
#include <deque>

namespace pt2kit {
namespace {

/// Some elements of one view of live memory.
struct LiveRanges {
  MemorySpace* space;
  DeviceView view;
  std::vector<Range> ranges;
};

std::vector<LiveRanges> memory_of(const LiveWeights& live, const OldSquares& question) {
  const StorageView& view = live.target.at(question.id).views[0];
  if (const auto whole = live.storages.find(view.storage); whole != live.storages.end()) {
    return {{whole->second.space.get(),
             whole->second.view(view.dtype, view.layout),
             {question.ranges.begin(), question.ranges.end()}}};
  }
  std::vector<LiveRanges> parts;
  if (!live.sliced.contains(view.storage)) return parts;
  for (const LiveSlice& slice : live.sliced.at(view.storage).slices) {
    std::vector<Range> indices;
    for (const Range range : question.ranges) indices.push_back(slice.box.indices_in(range));
    parts.push_back({slice.space.get(), slice.view, joined(std::move(indices))});
  }
  return parts;
}

}  // namespace

// Each piece has a sum of its own, so that the total does not depend on the order of the reports.
void sum_live_squares(const LiveWeights& live, std::span<OldSquares> questions) {
  constexpr int64_t kPieceElements = 64 * kChunkElements;
  std::deque<std::pair<OldSquares*, double>> pieces;
  PendingWrites pending(live.spaces);
  for (OldSquares& question : questions) {
    const std::vector<LiveRanges> parts = memory_of(live, question);
    if (std::ranges::any_of(parts, [](const LiveRanges& part) { return part.space->is_host(); })) continue;
    question.sum = 0;
    for (const LiveRanges& part : parts) {
      for (const Range range : part.ranges) {
        for (const Range piece : cut(range, kPieceElements)) {
          double& sum = pieces.emplace_back(&question, 0).second;
          part.space->stream()->measure(component_of(part.view.dtype), part.view.move(piece),
                                        [&sum](const Distance& distance) { sum = distance.squared_old; });
        }
      }
    }
  }
  pending.finish();
  for (const auto& [question, sum] : pieces) question->sum = question->sum.value_or(0) + sum;
}

}  // namespace pt2kit
