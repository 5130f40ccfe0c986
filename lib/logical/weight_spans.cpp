#include "lib/logical/weight_spans.h"

#include <algorithm>

namespace pt2kit {

WeightSpans::WeightSpans(const Target& target, const std::vector<WeightId>& ids) : target_(target) {
  for (const WeightId id : ids) {
    for (const StorageView& view : target.at(id).views) {
      if (view.layout.count() > 0) spans_.push_back(span_of(view, id));
    }
  }
  std::ranges::sort(spans_);
  for (size_t i = 0; i < spans_.size(); ++i) {
    const bool is_passed =
        i > 0 && spans_[i - 1].storage == spans_[i].storage && spans_[furthest_[i - 1]].end > spans_[i].end;
    furthest_.push_back(is_passed ? furthest_[i - 1] : i);
  }
}

std::optional<WeightId> WeightSpans::overlapping(WeightId id) const {
  const Weight& weight = target_.at(id);
  if (weight.byte_count() == 0) return std::nullopt;
  for (const StorageView& view : weight.views) {
    const Span own = span_of(view, id);
    const auto after =
        std::ranges::lower_bound(spans_, Span{.storage = own.storage, .begin = own.end, .end = 0, .id = {}});
    if (after == spans_.begin()) continue;
    const Span& other = spans_[furthest_[static_cast<size_t>(after - spans_.begin()) - 1]];
    if (other.storage == own.storage && other.end > own.begin) return other.id;
  }
  return std::nullopt;
}

WeightSpans::Span WeightSpans::span_of(const StorageView& view, WeightId id) {
  return {.storage = view.storage,
          .begin = bytes_of(view.layout.offset, view.dtype),
          .end = bytes_of(view.layout.extent(), view.dtype),
          .id = id};
}

}  // namespace pt2kit
