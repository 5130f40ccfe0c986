#include "lib/plan/global_scale.h"

#include "formats/io/buffer.h"
#include "formats/support/text.h"
#include "formats/tensor/partial.h"

namespace pt2kit {
namespace {

constexpr int64_t kSearchedElements = 8 * kCodedElements;
// A group's scale may be up to half a step above the largest float8, 448, and is then rounded as any other is.
constexpr float kMostOfRange = 464.0F / 448;
// Under a scale for values that are much larger, small groups would lose the precision of their own scales.
constexpr float kLeastOfRange = 0.25F;

/// The largest magnitude of some values. Values that are not finite are refused as they are encoded.
float peak_of(const Tensor& floats, Range range) {
  const Buffer values(bytes_of(kCodedElements, DType::float32));
  float peak = 0;
  for (const Range part : cut(range, kCodedElements)) {
    read_rounded(floats, part, DType::float32, values.as<float>());
    const Extremes found = vector_kernels().extremes(values.as<float>(), static_cast<size_t>(part.count));
    if (found.is_finite) peak = std::max({peak, -found.min, found.max});
  }
  return peak;
}

}  // namespace

GlobalScale::GlobalScale(QuantizedWeights sharers, std::optional<float> present, bool prefers_present)
    : sharers_(std::move(sharers)), given_(sharers_.size()), present_(present), prefers_present_(prefers_present) {}

void GlobalScale::add(const QuantizedWeight& weight, const Tensor& floats, Given given) {
  for (size_t i = 0; i < sharers_.size(); ++i) {
    if (sharers_[i].get() == &weight) given_[i] = given;
  }
  floats_.push_back(floats);
}

float GlobalScale::held_peak(const Job& job) const {
  std::vector<std::pair<Tensor, Range>> pieces;
  for (const Tensor& floats : floats_) {
    for (const Region& region : held_regions(floats)) {
      for (const Range range : cut({0, region.count()}, kSearchedElements))
        pieces.emplace_back(floats.box(region.origin, region.shape), range);
    }
  }
  std::vector<float> peaks(pieces.size() + 1);
  job.for_each(pieces.size(), [&](size_t i) { peaks[i] = peak_of(pieces[i].first, pieces[i].second); });
  return std::ranges::max(peaks);
}

const GlobalScale::Decision& GlobalScale::decided() {
  std::unique_lock lock(mutex_);
  if (decision_) return *decision_;
  while (!peak_ && !failure_ && next_tensor_ < floats_.size()) {
    const Tensor& floats = floats_[next_tensor_];
    const Range piece = intersect({next_element_, kSearchedElements}, {0, floats.count()});
    next_element_ = piece.end() < floats.count() ? piece.end() : 0;
    next_tensor_ += next_element_ == 0 ? 1 : 0;
    ++searching_;
    lock.unlock();
    try {
      const float peak = peak_of(floats, piece);
      lock.lock();
      largest_ = std::max(largest_, peak);
    } catch (const std::exception&) {
      lock.lock();
      failure_ = std::current_exception();
    }
    if (--searching_ == 0) searched_.notify_all();
  }
  searched_.wait(lock, [&] { return searching_ == 0; });
  if (failure_) std::rethrow_exception(failure_);
  return decision_ ? *decision_ : decision_.emplace(decide(peak_.value_or(largest_)));
}

GlobalScale::Decision GlobalScale::decide(float peak) const {
  const Codec& codec = *sharers_[0]->codec;
  const float fresh = codec.global_scale_for(peak);
  const Given least = std::ranges::min(given_);
  if (least == Given::all_values && !prefers_present_) return {fresh};
  const float range = present_ ? codec.peak_for(*present_) : 0;
  const bool can_be_fresh = least >= Given::a_change_of_all;
  if (present_ && peak < kMostOfRange * range && (!can_be_fresh || peak >= kLeastOfRange * range))
    return {.value = *present_, .is_kept = !can_be_fresh || fresh != *present_};
  if (can_be_fresh) return {fresh};
  std::vector<std::string> lacking;
  for (size_t i = 0; i < sharers_.size(); ++i) {
    if (given_[i] < Given::a_change_of_all) lacking.push_back(sharers_[i]->name);
  }
  return {
      .value = fresh,
      .refusal = fmt::format("a new value of {:.3g} is beyond the {:.3g} that its global scale reaches, and another "
                             "global scale needs all the floats of {}; give those in the same source",
                             peak, range, printable(join(lacking, " and ")))};
}

}  // namespace pt2kit
