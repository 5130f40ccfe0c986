#include "gpu/device_stats.h"

#include <map>

#include "formats/support/fail.h"

namespace pt2kit {
namespace {

constexpr uint64_t kMostFullPieces = 8192;
// Clearing and adding up a block's bins costs about as much as 16 KB of values.
constexpr uint64_t kSmallestPieceBytes = 256 << 10;
static_assert(kSummariesAtOnce * (sizeof(StatsTensor) + sizeof(StatsResult)) +
                  (kSummariesAtOnce + kMostFullPieces) * sizeof(Moments) <=
              Stream::kLargestTile);

/// The tensors of one dtype.
struct Launch {
  uint32_t piece_elements = 0;
  uint32_t pieces = 0;
  std::vector<StatsTensor> tensors;
};

std::map<DType, Launch> launches_for(std::span<const DeviceView> views, StatsResult* results) {
  uint64_t total_bytes = 0;
  for (const DeviceView& view : views) total_bytes += bytes_of(view.layout.count(), view.dtype);
  const uint64_t piece_bytes = round_up(divide_up(total_bytes, kMostFullPieces), kSmallestPieceBytes);
  std::map<DType, Launch> launches;
  for (const DeviceView& view : views) {
    Launch& launch = launches[view.dtype];
    launch.piece_elements = static_cast<uint32_t>(piece_bytes / size_of(view.dtype));
    const int64_t count = view.layout.count();
    launch.tensors.push_back({.base = view.base,
                              .count = count,
                              .first_piece = launch.pieces,
                              .piece_count = static_cast<uint32_t>(divide_up<int64_t>(count, launch.piece_elements)),
                              .result = results++,
                              .view = strided_view(view.layout)});
    launch.pieces += launch.tensors.back().piece_count;
  }
  return launches;
}

}  // namespace

void summarize_on_device(DeviceStream& stream, std::span<const DeviceView> views,
                         const MemorySpace::SummaryReport& report) {
  const size_t results_bytes = views.size() * sizeof(StatsResult);
  const std::map<DType, Launch> launches = launches_for(views, reinterpret_cast<StatsResult*>(stream.scratch()));
  const auto* tensors =
      reinterpret_cast<const StatsTensor*>(stream.lend(views.size() * sizeof(StatsTensor), [&](std::byte* out) {
        for (const auto& [dtype, launch] : launches)
          out = std::ranges::copy(std::as_bytes(std::span(launch.tensors)), out).out;
      }));
  stream.raw().zero(stream.scratch(), results_bytes);
  for (const auto& [dtype, launch] : launches) {
    // The launches run in turn, so they share the room for their pieces.
    const StatsArguments arguments{.tensors = tensors,
                                   .tensor_count = static_cast<uint32_t>(launch.tensors.size()),
                                   .piece_elements = launch.piece_elements,
                                   .piece_moments = reinterpret_cast<Moments*>(stream.scratch() + results_bytes)};
    stream.raw().launch(stats_kernel(dtype, arguments), launch.pieces);
    tensors += launch.tensors.size();
  }
  const auto* results = reinterpret_cast<const StatsResult*>(stream.fetch(stream.scratch(), results_bytes));
  for (size_t i = 0; i < views.size(); ++i) report(i, {results[i].moments, std::to_array(results[i].magnitudes)});
}

}  // namespace pt2kit
