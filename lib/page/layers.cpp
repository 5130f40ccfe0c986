#include "lib/page/layers.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "lib/text/figure_text.h"

namespace pt2kit {
namespace {

constexpr std::string_view kDigits = "0123456789";

/// The layer is the first part that is a number, or else the first number in any part.
std::pair<std::string, std::optional<int64_t>> without_layer(const std::string& name, bool drops_all_numbers) {
  std::vector<std::string> parts;
  std::optional<int64_t> layer;
  for (const std::string_view part : split(name, '.')) {
    const auto number = part.starts_with('-') ? std::nullopt : parse_integer(part);
    parts.emplace_back(number && (!layer || drops_all_numbers) ? "*" : part);
    if (!layer) layer = number;
  }
  const size_t first = name.find_first_of(kDigits);
  if (layer || first == std::string::npos) return {join(parts, "."), layer};
  const size_t end = std::min(name.find_first_not_of(kDigits, first), name.size());
  return {name.substr(0, first) + "*" + name.substr(end), parse_integer(name.substr(first, end - first))};
}

Families all_families(const std::vector<NamedFigure>& figures, bool drops_all_numbers) {
  Families found;
  std::unordered_map<std::string, size_t> known;
  for (const NamedFigure& figure : figures) {
    auto [label, layer] = without_layer(figure.name, drops_all_numbers);
    const auto [family, is_new] = known.emplace(label, found.labels.size());
    if (is_new) found.labels.push_back(std::move(label));
    found.family.push_back(family->second);
    found.layer.push_back(layer);
  }
  return found;
}

}  // namespace

bool is_worse(double a, double b) { return std::isnan(a) ? !std::isnan(b) : a > b; }

Families families_of(const std::vector<NamedFigure>& figures, size_t most, double (*weigh)(double, double)) {
  Families found = all_families(figures, false);
  if (found.labels.size() > most) found = all_families(figures, true);
  if (found.labels.size() <= most) return found;
  std::vector<double> weights(found.labels.size());
  for (size_t i = 0; i < figures.size(); ++i)
    weights[found.family[i]] = weigh(weights[found.family[i]], figures[i].value);
  std::vector<size_t> kept(weights.size());
  std::iota(kept.begin(), kept.end(), 0);
  std::ranges::stable_sort(kept, [&](size_t a, size_t b) { return is_worse(weights[a], weights[b]); });
  kept.resize(most - 1);
  std::ranges::sort(kept);
  std::vector<std::string> labels;
  for (const size_t family : kept) labels.push_back(found.labels[family]);
  labels.push_back(fmt::format("{} other names", count_text(weights.size() - kept.size())));
  for (size_t& family : found.family) family = static_cast<size_t>(std::ranges::find(kept, family) - kept.begin());
  found.labels = std::move(labels);
  return found;
}

std::string shortened(const std::string& name, size_t most) {
  // A character of three bytes or more may be twice as wide, and starts two columns.
  std::vector<size_t> columns;
  for (size_t at = 0; at < name.size(); ++at) {
    const auto byte = static_cast<unsigned char>(name[at]);
    if ((byte & 0xc0) != 0x80) columns.insert(columns.end(), byte >= 0xe0 ? 2 : 1, at);
  }
  if (columns.size() <= most) return name;
  return name.substr(0, columns[most / 3]) + "…" + name.substr(columns[columns.size() - (most - most / 3 - 2)]);
}

}  // namespace pt2kit
