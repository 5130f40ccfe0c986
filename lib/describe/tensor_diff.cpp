#include "lib/describe/tensor_diff.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/numeric/summary.h"
#include "formats/support/fail.h"
#include "lib/logical/quantized_weight.h"

namespace pt2kit {
namespace {

struct ChunkComparison {
  size_t pair = 0;
  Range range;
  uint64_t changed = 0;
  uint64_t rows = 0;
  int64_t first_row = -1;
  int64_t last_row = -1;
  double max_error = 0;
  double squared_error = 0;
  double squared_old = 0;
};

void raise_error(double& largest, double error) {
  if (std::isnan(error) || error > largest) largest = error;
}

double sum_of_squares(DType word, const std::byte* values, size_t count) {
  Summarizer summarizer(word, count);
  summarizer.add(values, count);
  const Moments moments = summarizer.finish().moments;
  return moments.squared_deviations + moments.mean * moments.mean * static_cast<double>(moments.finite);
}

void compare_chunk(const Tensor& before, const Tensor& after, const DiffOptions& options, ChunkComparison& result) {
  const Buffer old_values(bytes_of(result.range.count, before.dtype));
  const Buffer new_values(bytes_of(result.range.count, after.dtype));
  before.read(result.range, old_values.data());
  after.read(result.range, new_values.data());
  const size_t parts = is_complex(before.dtype) ? 2 : 1;
  const size_t words = static_cast<size_t>(result.range.count) * parts;
  const NumberFormat old_format = info(component_of(before.dtype)).format;
  const NumberFormat new_format = info(component_of(after.dtype)).format;
  const bool same_type = before.dtype == after.dtype;
  const bool by_bits = same_type && !options.atol && !options.rtol;
  result.squared_old = sum_of_squares(component_of(before.dtype), old_values.data(), words);
  if (same_type && std::memcmp(old_values.data(), new_values.data(), old_values.size()) == 0) return;
  const int64_t row_length = row_length_of(before.shape);
  int64_t last_element = -1;
  for (size_t i = 0; i < words; ++i) {
    const uint64_t old_bits = load_element(old_values.data(), i, old_format.bytes);
    const uint64_t new_bits = load_element(new_values.data(), i, new_format.bytes);
    if (same_type && old_bits == new_bits) continue;
    const double old_value = to_double(old_bits, old_format);
    const double new_value = to_double(new_bits, new_format);
    const bool equal = old_value == new_value || (std::isnan(old_value) && std::isnan(new_value));
    double error = equal ? 0 : std::abs(new_value - old_value);
    if (same_type && !is_float_format(old_format)) {
      // A double cannot tell neighbouring 64-bit integers apart.
      const uint64_t old_key = order_key(old_bits, old_format);
      const uint64_t new_key = order_key(new_bits, new_format);
      error = static_cast<double>(std::max(old_key, new_key) - std::min(old_key, new_key));
    }
    const bool close =
        error == 0 ||
        (std::isfinite(error) && error <= options.atol.value_or(0) + options.rtol.value_or(0) * std::abs(old_value));
    raise_error(result.max_error, error);
    result.squared_error += error * error;
    const int64_t element = result.range.first + static_cast<int64_t>(i / parts);
    if ((close && !by_bits) || element == std::exchange(last_element, element)) continue;
    ++result.changed;
    if (element < (result.last_row + 1) * row_length) continue;
    result.last_row = element / row_length;
    if (result.rows++ == 0) result.first_row = result.last_row;
  }
}

std::string stored_dtype_of(const NamedTensor& item) {
  if (!item.quantized) return item.dtype_name();
  const QuantizedWeight& weight = *item.quantized;
  // The dtype of packed codes says nothing of their values.
  const bool is_packed =
      weight.part(QuantizedPart::Role::scales) != nullptr && weight.parts[0].values.count() < item.tensor.count();
  return is_packed ? weight.scheme : std::string(name_of(weight.parts[0].values.dtype));
}

/// Compares two tensors without reading their values. `change` stays empty if the values must decide.
TensorDifference compare_descriptions(const TensorPair& pair, std::vector<std::string>& warnings) {
  TensorDifference out;
  out.name = pair.name;
  if (pair.old_side != nullptr)
    std::tie(out.old_dtype, out.old_shape) = std::pair(stored_dtype_of(*pair.old_side), pair.old_side->tensor.shape);
  if (pair.new_side != nullptr)
    std::tie(out.new_dtype, out.new_shape) = std::pair(stored_dtype_of(*pair.new_side), pair.new_side->tensor.shape);
  if (pair.old_side == nullptr || pair.new_side == nullptr) {
    out.change = pair.old_side == nullptr ? "added" : "removed";
    return out;
  }
  const std::string& old_reason = pair.old_side->unreadable;
  const std::string& new_reason = pair.new_side->unreadable;
  if (out.old_dtype != out.new_dtype) out.change = "retyped";
  if (out.old_shape != out.new_shape) out.change = "reshaped";
  if (out.change.empty() && old_reason != new_reason)
    out.change = old_reason == kNoValues ? "filled" : new_reason == kNoValues ? "emptied" : "retyped";
  if (out.change.empty() && !old_reason.empty() && old_reason != kNoValues &&
      !same_raw_bytes(pair.old_side->raw, pair.new_side->raw)) {
    out.change = "opaque";
    warnings.push_back(fmt::format("the values of {} cannot be compared, since it is {}, and its bytes {}", pair.name,
                                   old_reason, pair.old_side->raw.empty() ? "are unknown" : "differ"));
  }
  if (old_reason.empty() && new_reason.empty() && out.old_shape == out.new_shape &&
      is_complex(pair.old_side->tensor.dtype) == is_complex(pair.new_side->tensor.dtype)) {
    out.elements = static_cast<uint64_t>(element_count(out.old_shape));
    out.rows = out.old_shape.empty() ? 1 : static_cast<uint64_t>(out.old_shape[0]);
  }
  return out;
}

void merge_chunks(std::span<const ChunkComparison> chunks, TensorDifference& out) {
  double squared_error = 0;
  double squared_old = 0;
  int64_t last_row = -1;
  for (const ChunkComparison& chunk : chunks) {
    squared_error += chunk.squared_error;
    squared_old += chunk.squared_old;
    raise_error(out.max_error, chunk.max_error);
    if (chunk.changed == 0) continue;
    out.changed_elements += chunk.changed;
    out.changed_rows += chunk.rows - (chunk.first_row == last_row ? 1 : 0);
    last_row = chunk.last_row;
  }
  out.relative_error = squared_error == 0 ? 0 : std::sqrt(squared_error / squared_old);
  if (out.change.empty() && out.changed_elements > 0) out.change = "changed";
}

}  // namespace

void compare_tensors(const std::vector<TensorPair>& pairs, const DiffOptions& options, Job& job, DiffReport& report) {
  std::vector<ChunkComparison> chunks;
  for (size_t i = 0; i < pairs.size(); ++i) {
    const TensorDifference& entry = report.tensors.emplace_back(compare_descriptions(pairs[i], report.warnings));
    for (const Range range : cut({0, static_cast<int64_t>(entry.elements)}, 4 * kChunkElements)) {
      chunks.push_back({i, range});
      job.expect(bytes_of(range.count, pairs[i].old_side->tensor.dtype));
    }
  }
  job.for_each(chunks.size(), [&](size_t index) {
    const TensorPair& pair = pairs[chunks[index].pair];
    compare_chunk(pair.old_side->tensor, pair.new_side->tensor, options, chunks[index]);
    job.advance(bytes_of(chunks[index].range.count, pair.old_side->tensor.dtype));
  });
  for (size_t i = 0; i < pairs.size(); ++i)
    merge_chunks(std::ranges::equal_range(chunks, i, {}, &ChunkComparison::pair), report.tensors[i]);

  report.equal_tensors =
      std::erase_if(report.tensors, [](const TensorDifference& entry) { return entry.change.empty(); });
}

}  // namespace pt2kit
