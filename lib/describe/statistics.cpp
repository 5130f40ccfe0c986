#include "lib/describe/statistics.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "formats/io/buffer.h"

namespace pt2kit {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Number number_of_key(uint64_t key, DType dtype) {
  if (is_floating(dtype)) return float_of_key(key);
  if (info(dtype).format.encoding == Encoding::signed_integer) return static_cast<int64_t>(key ^ kDoubleSign);
  return key;
}

/// One bin for each power of two from the largest magnitude down. The first bin takes all that is smaller.
void fill_histogram(const Summary& summary, TensorStats& stats) {
  constexpr size_t kBins = 12;
  const auto& counts = summary.magnitudes;
  size_t end = counts.size();
  while (end > 0 && counts[end - 1] == 0) --end;
  if (end == 0) return;
  const size_t first = end - std::min(end, kBins);
  stats.histogram.assign(counts.begin() + static_cast<ptrdiff_t>(first), counts.begin() + static_cast<ptrdiff_t>(end));
  for (size_t bin = 0; bin < first; ++bin) stats.histogram.front() += counts[bin];
  stats.histogram_edges.push_back(0);
  for (size_t bin = first + 1; bin <= end; ++bin) {
    stats.histogram_edges.push_back(
        bin == counts.size() ? kInfinity : std::ldexp(1.0, static_cast<int>(bin) - static_cast<int>(kFloatBias)));
  }
}

struct StatsTask {
  size_t tensor;
  Range range;
  Summary summary = {};
};

void summarize(const Tensor& tensor, StatsTask& task) {
  constexpr uint64_t kBlockBytes = 128 << 10;  // A block of this size is read and counted while it is in the L2 cache.
  const size_t parts = is_complex(tensor.dtype) ? 2 : 1;
  Summarizer summarizer(component_of(tensor.dtype), static_cast<size_t>(task.range.count) * parts);
  const Buffer block(kBlockBytes);
  for (const Range range : cut(task.range, static_cast<int64_t>(kBlockBytes / size_of(tensor.dtype)))) {
    tensor.read(range, block.data());
    summarizer.add(block.data(), static_cast<size_t>(range.count) * parts);
  }
  task.summary = summarizer.finish();
}

}  // namespace

TensorStats stats_of(const Summary& summary, DType dtype) {
  const Moments& moments = summary.moments;
  TensorStats stats;
  stats.nan = moments.nan;
  stats.infinite = moments.positive_infinity + moments.negative_infinity;
  stats.zeros = moments.zeros;
  const bool any = moments.finite > 0;
  stats.min = stats.finite_min = any ? number_of_key(moments.min_key, component_of(dtype)) : kNan;
  stats.max = stats.finite_max = any ? number_of_key(moments.max_key, component_of(dtype)) : kNan;
  stats.mean = stats.finite_mean = any ? moments.mean : kNan;
  stats.finite_deviation =
      moments.finite > 1 ? std::sqrt(moments.squared_deviations / static_cast<double>(moments.finite - 1)) : kNan;
  stats.deviation = stats.nan + stats.infinite > 0 ? kNan : stats.finite_deviation;
  if (stats.infinite > 0) {
    if (moments.negative_infinity > 0 || !any) stats.min = moments.negative_infinity > 0 ? -kInfinity : kInfinity;
    if (moments.positive_infinity > 0 || !any) stats.max = moments.positive_infinity > 0 ? kInfinity : -kInfinity;
    stats.mean = moments.negative_infinity == 0 ? kInfinity : moments.positive_infinity == 0 ? -kInfinity : kNan;
  }
  if (stats.nan > 0) stats.min = stats.max = stats.mean = kNan;
  fill_histogram(summary, stats);
  return stats;
}

std::vector<TensorStats> compute_stats(const std::vector<Tensor>& tensors, Job& job) {
  constexpr int64_t kTaskElements = int64_t{4} << 20;
  constexpr size_t kBatchTasks = 2048;  // Each task holds a summary until the batch is merged, in order.
  // The order of elements does not matter here, so each tensor is read in the order of its bytes.
  std::vector<Tensor> ordered;
  for (const Tensor& tensor : tensors) {
    ordered.push_back(tensor.permuted(tensor.pieces.at(0).layout.storage_order()));
    job.expect(tensor.byte_count());
  }
  std::vector<TensorStats> results;
  std::vector<StatsTask> batch;
  Summary total;
  const auto run_batch = [&] {
    job.for_each(batch.size(), [&](size_t index) {
      const Tensor& tensor = ordered[batch[index].tensor];
      summarize(tensor, batch[index]);
      job.advance(bytes_of(batch[index].range.count, tensor.dtype));
    });
    for (const StatsTask& task : batch) {
      total.merge(task.summary);
      if (task.range.end() == ordered[task.tensor].count())
        results.push_back(stats_of(std::exchange(total, {}), ordered[task.tensor].dtype));
    }
    batch.clear();
  };
  for (size_t index = 0; index < ordered.size(); ++index) {
    for (int64_t first = 0, count = ordered[index].count(); first < count; first += kTaskElements) {
      batch.push_back({index, {first, std::min(kTaskElements, count - first)}});
      if (batch.size() == kBatchTasks) run_batch();
    }
  }
  run_batch();
  return results;
}

}  // namespace pt2kit
