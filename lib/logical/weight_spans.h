#pragma once

#include <optional>
#include <vector>
#include "formats/target/target.h"

namespace pt2kit {

/// The bytes that some weights reach in each storage.
class WeightSpans {
 public:
  WeightSpans(const Target& target, const std::vector<WeightId>& ids);

  /// A listed weight that reaches some of the same bytes as `id`.
  std::optional<WeightId> overlapping(WeightId id) const;

 private:
  struct Span {
    size_t storage;
    uint64_t begin, end;
    WeightId id;
    auto operator<=>(const Span&) const = default;
  };

  static Span span_of(const StorageView& view, WeightId id);

  const Target& target_;
  std::vector<Span> spans_;
  /// For each span, the span that ends last among it and the earlier spans of its storage.
  std::vector<size_t> furthest_;
};

}  // namespace pt2kit
