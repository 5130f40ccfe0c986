#include "gpu/device_stats.h"

#include "formats/base/buffer.h"
#include "formats/base/fail.h"

namespace pt2kit {
namespace {

using Magnitudes = decltype(Summary::magnitudes);

constexpr uint64_t kMostFullPieces = 8192;
// Clearing and adding up a block's bins costs about as much as 16 KB of values.
constexpr uint64_t kSmallestPieceBytes = 256 << 10;
static_assert(kSummariesAtOnce * (sizeof(StatsTensor) + sizeof(Magnitudes)) +
                  (kSummariesAtOnce + kMostFullPieces) * (sizeof(StatsPiece) + sizeof(Moments)) <=
              Lane::kLargestTile);

/// Sorted by dtype, so that each kernel takes a run of them.
std::vector<StatsPiece> pieces_of(std::span<const DeviceView> views) {
  uint64_t total_bytes = 0;
  for (const DeviceView& view : views) total_bytes += bytes_of(view.layout.count(), view.dtype);
  const uint64_t piece_bytes = round_up(divide_up(total_bytes, kMostFullPieces), kSmallestPieceBytes);
  std::vector<StatsPiece> pieces;
  for (uint32_t tensor = 0; tensor < views.size(); ++tensor) {
    const auto piece_elements = static_cast<int64_t>(piece_bytes / size_of(views[tensor].dtype));
    for (const Range range : cut({0, views[tensor].layout.count()}, piece_elements))
      pieces.push_back({range.first, static_cast<uint32_t>(range.count), tensor});
  }
  std::ranges::stable_sort(pieces, {}, [&](const StatsPiece& piece) { return views[piece.tensor].dtype; });
  return pieces;
}

}  // namespace

std::vector<Summary> summarize_on_device(DeviceLane& lane, std::span<const DeviceView> views) {
  const std::vector<StatsPiece> pieces = pieces_of(views);
  const size_t tensors_bytes = views.size() * sizeof(StatsTensor);
  const size_t magnitudes_bytes = views.size() * sizeof(Magnitudes);
  const std::byte* tables = lane.lend(tensors_bytes + std::span(pieces).size_bytes(), [&](std::byte* out) {
    for (size_t i = 0; i < views.size(); ++i) {
      new (out + i * sizeof(StatsTensor))
          StatsTensor{views[i].base, reinterpret_cast<uint64_t*>(lane.scratch() + i * sizeof(Magnitudes)),
                      strided_view(views[i].layout)};
    }
    std::ranges::copy(std::as_bytes(std::span(pieces)), out + tensors_bytes);
  });
  lane.stream().zero(lane.scratch(), magnitudes_bytes);
  for (size_t first = 0, end = 0; first < pieces.size(); first = end) {
    const DType dtype = views[pieces[first].tensor].dtype;
    while (end < pieces.size() && views[pieces[end].tensor].dtype == dtype) ++end;
    const StatsArguments arguments{reinterpret_cast<const StatsTensor*>(tables),
                                   reinterpret_cast<const StatsPiece*>(tables + tensors_bytes) + first,
                                   reinterpret_cast<Moments*>(lane.scratch() + magnitudes_bytes) + first};
    lane.stream().launch(stats_kernel(dtype, arguments), static_cast<uint32_t>(end - first));
  }

  const Buffer results(magnitudes_bytes + pieces.size() * sizeof(Moments));
  lane.read(lane.scratch(), results.span());
  std::vector<Summary> summaries(views.size());
  for (size_t i = 0; i < views.size(); ++i)
    summaries[i].magnitudes = load<Magnitudes>(results.data() + i * sizeof(Magnitudes));
  for (size_t i = 0; i < pieces.size(); ++i)
    summaries[pieces[i].tensor].moments.merge(load<Moments>(results.data() + magnitudes_bytes + i * sizeof(Moments)));
  return summaries;
}

}  // namespace pt2kit
