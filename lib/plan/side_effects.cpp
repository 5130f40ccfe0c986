#include "lib/plan/side_effects.h"

namespace pt2kit {
namespace {

/// The bytes that the changed weights reach in each storage.
class ChangedSpans {
 public:
  ChangedSpans(const Target& target, const std::set<WeightId>& changed) : target_(target) {
    for (const WeightId id : changed) {
      for (const Home& home : target.at(id).homes) {
        if (home.layout.count() > 0) spans_.push_back(span_of(home, id));
      }
    }
    std::ranges::sort(spans_);
    for (size_t i = 0; i < spans_.size(); ++i) {
      const bool is_passed =
          i > 0 && spans_[i - 1].storage == spans_[i].storage && spans_[furthest_[i - 1]].end > spans_[i].end;
      furthest_.push_back(is_passed ? furthest_[i - 1] : i);
    }
  }

  /// A changed weight that reaches some of the same bytes as an unchanged one.
  std::optional<WeightId> overlapping(WeightId id) const {
    const Weight& weight = target_.at(id);
    if (weight.homes.empty() || weight.byte_count() == 0) return std::nullopt;
    const Span own = span_of(weight.homes[0], id);
    const auto after = std::ranges::lower_bound(spans_, Span{own.storage, own.end, 0, {}});
    if (after == spans_.begin()) return std::nullopt;
    const Span& other = spans_[furthest_[static_cast<size_t>(after - spans_.begin()) - 1]];
    return other.storage == own.storage && other.end > own.begin ? std::optional(other.id) : std::nullopt;
  }

 private:
  struct Span {
    size_t storage;
    uint64_t begin, end;
    WeightId id;
    auto operator<=>(const Span&) const = default;
  };

  static Span span_of(const Home& home, WeightId id) {
    return {home.storage, bytes_of(home.layout.offset, home.dtype), bytes_of(home.layout.extent(), home.dtype), id};
  }

  const Target& target_;
  std::vector<Span> spans_;
  std::vector<size_t> furthest_;  // For each span, the one that ends last among it and those before it in its storage.
};

}  // namespace

void note_side_effects(Plan& plan, const std::set<WeightId>& changed) {
  const Target& target = plan.result();
  const ChangedSpans spans(target, changed);
  for (const WeightId id : target.tensor_ids(plan.models)) {
    if (changed.contains(id) || plan.emptied.contains(id)) continue;
    const std::optional<WeightId> other = spans.overlapping(id);
    if (!other) {
      plan.report.unchanged.push_back(target.label_of(id));
      continue;
    }
    const bool is_tie = target.at(id).homes[0].layout.same_view(target.at(*other).homes[0].layout);
    plan.report.notes.push_back(fmt::format("{} {} too: it shares storage with {}", target.label_of(id),
                                            is_tie ? "changes" : "may change", target.label_of(*other)));
  }
}

}  // namespace pt2kit
