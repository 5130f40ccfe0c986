#include "lib/checks/quantized_change.h"

#include <algorithm>

namespace pt2kit {
namespace {

int64_t rows_in(const QuantizedWeight& weight) {
  return weight.shape.empty() ? 1 : std::max<int64_t>(weight.shape[0], 1);
}

int64_t codes_per_row(const QuantizedWeight& weight) {
  return std::max<int64_t>(weight.parts[0].values.count() / rows_in(weight), 1);
}

}  // namespace

QuantizedChanges::QuantizedChanges(const Plan& plan, std::set<WeightId> overlapped)
    : plan_(plan), overlapped_(std::move(overlapped)) {
  for (const Change& change : plan.changes) {
    if (change.elements > 0) by_weight_.emplace(change.id, &change);
  }
}

std::vector<const Change*> QuantizedChanges::changes_of(const Entry& entry) const {
  std::vector<const Change*> found;
  for (size_t i = 0; i < entry.parts.size(); ++i) {
    const std::optional<Layout>& window = entry.weight->parts[i].window;
    for (auto [item, end] = by_weight_.equal_range(entry.parts[i]); item != end; ++item) {
      const std::optional<Layout>& changed = item->second->window;
      if (!window || !changed || window->offset == changed->offset) found.push_back(item->second);
    }
  }
  return found;
}

std::optional<std::vector<Range>> QuantizedChanges::named_rows(const Entry& entry) const {
  std::vector<Range> rows;
  for (const Change* change : changes_of(entry)) {
    if (!change->quantization || !change->quantization->named_rows) return std::nullopt;
    std::ranges::copy(*change->quantization->named_rows, std::back_inserter(rows));
  }
  return rows.empty() ? std::nullopt : std::optional(joined(std::move(rows)));
}

Range held_values(const Plan& plan, const QuantizedIndex::Entry& entry) {
  const QuantizedWeight& weight = *entry.weight;
  const std::vector<Range> held = plan.source().held_ranges(entry.parts[0]);
  if (held.empty()) return {};
  // A slice that is not one run of rows cannot be decoded, and reading all the values is refused with that cause.
  if (!plan.source().is_sliced(entry.parts[0]) || held.size() > 1) return {0, element_count(weight.shape)};
  const int64_t first = divide_up(held[0].first, codes_per_row(weight));
  const int64_t end = std::min(held[0].end() / codes_per_row(weight), rows_in(weight));
  return {first * row_length_of(weight.shape), std::max<int64_t>(end - first, 0) * row_length_of(weight.shape)};
}

// Only floats that were quantized here are known to change no scale beyond the rows of their codes.
std::vector<Range> QuantizedChanges::values_reached(const Entry& entry) const {
  const QuantizedWeight& weight = *entry.weight;
  if (is_overlapped(entry) && changes_of(entry).empty()) return {{0, element_count(weight.shape)}};
  std::vector<Range> rows;
  for (const Change* change : changes_of(entry)) {
    if (change->quantization && change->id != entry.parts[0]) continue;
    const auto touched = change->quantization ? change->edit->touched(0) : std::nullopt;
    if (!touched) return {{0, element_count(weight.shape)}};
    for (const Range codes : *touched) {
      const int64_t first = codes.first / codes_per_row(weight);
      rows.push_back({first, divide_up(codes.end(), codes_per_row(weight)) - first});
    }
  }
  for (Range& some : rows) some = {some.first * row_length_of(weight.shape), some.count * row_length_of(weight.shape)};
  return joined(std::move(rows));
}

bool QuantizedChanges::is_overlapped(const Entry& entry) const {
  return std::ranges::any_of(entry.parts, [&](WeightId id) { return overlapped_.contains(id); });
}

}  // namespace pt2kit
