#include "lib/match/copy_finder.h"

#include <algorithm>
#include <cstring>

#include "formats/support/fail.h"
#include "formats/tensor/partial.h"
#include "lib/logical/quantized_weight.h"

namespace pt2kit {
namespace {

// The sample is longer than a row, since the padding row of an embedding is zeros.
constexpr int64_t kSampledElements = 1 << 14;

bool are_all_alike(const Tensor& values) {
  const std::string start = values.read_string({0, std::min(values.count(), kSampledElements)});
  const size_t width = size_of(values.dtype);
  return start.empty() || start.substr(width) == start.substr(0, start.size() - width);
}

/// Rounding to 8 bits moves values by a few hundredths at most, and rounding to fewer by a few tenths. Unrelated values
/// differ by more than their size.
bool is_rounding_of(const Tensor& decoded, bool has_few_bits, const std::vector<double>& exact) {
  const double largest_error = has_few_bits ? 0.5 : 0.1;
  const std::vector<double> found = numbers_of(decoded, std::ssize(exact));
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    errors += (found[i] - exact[i]) * (found[i] - exact[i]);
    squares += exact[i] * exact[i];
  }
  return errors < largest_error * largest_error * squares;
}

/// Reading a row of a sharded table is refused if another rank holds it. The result is then `otherwise`.
template <typename Read, typename Result>
Result unless_held_elsewhere(const Read& read, Result otherwise) {
  try {
    return read();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::refused) throw;
    return otherwise;
  }
}

bool are_equal(const Tensor& a, const Tensor& b) {
  return unless_held_elsewhere([&] { return a.has_values_of(b); }, true);
}

/// Each rank of a sharded trainer compares the slices that it holds.
void narrow_to_held(std::vector<Tensor>& tensors) {
  const std::vector<Region> held = is_partial(tensors[0]) ? held_regions(tensors[0]) : std::vector<Region>();
  const Tensor whole = held.empty() ? Tensor() : tensors[0];
  for (size_t i = 0; i < held.size(); ++i)
    (i == 0 ? tensors[0] : tensors.emplace_back()) = whole.box(held[i].origin, held[i].shape);
}

}  // namespace

void CopyFinder::add(size_t key, std::vector<Tensor> tensors) {
  if (tensors.empty()) return;
  narrow_to_held(tensors);
  if (is_partial(tensors[0])) return;
  std::vector<Candidate>& alike = unread_[{tensors[0].dtype, tensors[0].shape}];
  alike.push_back({key, std::move(tensors)});
}

void CopyFinder::add_rounded(size_t key, Tensor decoded, bool has_few_bits) {
  const Shape shape = decoded.shape;
  rounded_.emplace(shape, Candidate{key, {std::move(decoded)}, has_few_bits});
}

std::vector<size_t> CopyFinder::copies_of(std::vector<Tensor> tensors) {
  if (tensors.empty()) return {};
  narrow_to_held(tensors);
  return unless_held_elsewhere([&] { return search(tensors); }, std::vector<size_t>());
}

std::vector<size_t> CopyFinder::search(const std::vector<Tensor>& tensors) {
  const Tensor& first = tensors[0];
  const auto alike = unread_.find({first.dtype, first.shape});
  if (alike == unread_.end() && !rounded_.contains(first.shape)) return {};
  for (Candidate& candidate : alike == unread_.end() ? std::vector<Candidate>() : std::exchange(alike->second, {})) {
    const std::string opening = candidate.tensors[0].opening();
    if (!candidate.tensors[0].pieces.empty()) by_alias_.emplace(candidate.tensors[0].alias_key(), candidate.key);
    by_opening_.emplace(opening, std::move(candidate));
  }

  std::vector<size_t> keys;
  if (tensors.size() == 1 && first.count() > 0 && are_all_alike(first)) {
    for (auto [found, end] = by_alias_.equal_range(first.alias_key()); found != end; ++found)
      keys.push_back(found->second);
    return keys;
  }
  for (auto [found, end] = by_opening_.equal_range(first.opening()); found != end; ++found) {
    if (std::ranges::equal(tensors, found->second.tensors, are_equal)) keys.push_back(found->second.key);
    if (first.count() == 0 && !keys.empty()) return keys;
  }
  if (!is_floating(first.dtype) || !rounded_.contains(first.shape)) return keys;
  const std::vector<double> exact = numbers_of(first, kSampledElements);
  for (auto [found, end] = rounded_.equal_range(first.shape); found != end; ++found) {
    if (is_rounding_of(found->second.tensors[0], found->second.has_few_bits, exact)) keys.push_back(found->second.key);
  }
  return keys;
}

bool appears_within(const Tensor& part, const Tensor& whole) {
  constexpr int64_t kLeastElements = 4;
  constexpr int64_t kMostElements = 64;
  const int64_t length = std::min(part.shape.empty() ? 1 : part.shape.back(), kMostElements);
  if (part.dtype != whole.dtype || length < kLeastElements || part.count() == 0 || whole.count() < part.count())
    return false;
  const auto search = [&] {
    const std::string row = part.read_string({0, length});
    const size_t width = size_of(part.dtype);
    if (row.substr(width) == row.substr(0, row.size() - width)) return false;
    return std::ranges::any_of(cut({0, whole.count()}, kChunkElements), [&](Range chunk) {
      const std::string values = whole.read_string(intersect({chunk.first, chunk.count + length}, {0, whole.count()}));
      return memmem(values.data(), values.size(), row.data(), row.size()) != nullptr;
    });
  };
  return unless_held_elsewhere(search, false);
}

}  // namespace pt2kit
