#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "formats/numeric/cast.h"
#include "formats/numeric/summary.h"
#include "formats/support/text.h"
#include "lib/describe/diff_order.h"
#include "lib/logical/quantized_weight.h"
#include "lib/page/charts.h"
#include "lib/page/pages.h"
#include "lib/text/figure_text.h"

namespace pt2kit {
namespace {

using RankedDifferences = std::vector<const TensorDifference*>;

Magnitudes magnitudes_in(const Summary& summary) {
  Magnitudes found;
  for (size_t bin = 0; bin < kMagnitudeBins; ++bin) {
    if (summary.magnitudes[bin] > 0)
      found[static_cast<int>(bin) - static_cast<int>(kFloatBias)] = summary.magnitudes[bin];
  }
  return found;
}

Html change_histogram(const TensorPair& pair, const TensorDifference& difference, const Job& job) {
  const std::vector<Range> chunks = cut({0, pair.old_side->tensor.count()}, kChunkElements);
  std::array<Summary, 2> totals;
  std::mutex mutex;
  job.for_each(chunks.size(), [&](size_t index) {
    const auto count = static_cast<size_t>(chunks[index].count);
    std::array values = {std::vector<float>(count), std::vector<float>(count)};
    CastTally ignored;
    read_as(pair.old_side->tensor, chunks[index], DType::float32, reinterpret_cast<std::byte*>(values[0].data()),
            ignored);
    read_as(pair.new_side->tensor, chunks[index], DType::float32, reinterpret_cast<std::byte*>(values[1].data()),
            ignored);
    std::ranges::transform(values[1], values[0], values[1].begin(), std::minus<>());
    for (size_t side = 0; side < 2; ++side) {
      Summarizer summarizer(DType::float32, count);
      summarizer.add(reinterpret_cast<const std::byte*>(values[side].data()), count);
      const std::lock_guard lock(mutex);
      totals[side].merge(summarizer.finish());
    }
  });
  return histogram(pair.name, "relative change " + figure_text(difference.relative_error), magnitudes_in(totals[0]),
                   magnitudes_in(totals[1]));
}

Html change_histograms(const std::vector<TensorPair>& pairs, const RankedDifferences& moved, const Job& job) {
  constexpr size_t kMostHistograms = 6;
  Html charts;
  for (const TensorDifference* difference : std::span(moved).first(std::min(moved.size(), kMostHistograms))) {
    const TensorPair& pair = *std::ranges::find(pairs, difference->name, &TensorPair::name);
    if (!is_complex(pair.old_side->tensor.dtype)) charts.add("{}", change_histogram(pair, *difference, job));
  }
  return charts.text().empty() ? charts : Html().add("<div class='several'>{}</div>", charts);
}

Html table_of_moved(const RankedDifferences& moved) {
  constexpr size_t kMostRows = 10;
  std::vector<std::vector<std::string>> rows = {{"tensor", "relative change", "largest change", "elements changed"}};
  for (const TensorDifference* tensor : std::span(moved).first(std::min(moved.size(), kMostRows))) {
    rows.push_back({tensor->name, figure_text(tensor->relative_error), figure_text(tensor->max_error),
                    percent_text(tensor->changed_elements, tensor->elements)});
  }
  return html_table(rows);
}

uint64_t stored_bytes_of(const NamedTensor& item) {
  if (!item.quantized) return item.tensor.byte_count();
  uint64_t bytes = 0;
  for (const QuantizedPart& part : item.quantized->parts) bytes += part.values.byte_count();
  return bytes;
}

std::vector<std::string> remarks_on(const DiffReport& report, const RankedDifferences& moved) {
  std::vector<std::string> lines;
  if (!moved.empty())
    lines.push_back(fmt::format("{} moved most, with a relative change of {}. The median of those that moved is {}.",
                                moved[0]->name, figure_text(moved[0]->relative_error),
                                figure_text(moved[moved.size() / 2]->relative_error)));
  std::map<std::string, std::vector<std::string>> by_kind;
  for (const TensorDifference& tensor : report.tensors) {
    if (tensor.change != "changed") by_kind[tensor.change].push_back(tensor.name);
  }
  for (auto& [kind, names] : by_kind) lines.push_back(fmt::format("{}: {}", kind, first_few(std::move(names))));
  for (const std::string& line : report.graph) lines.push_back("graph: " + line);
  for (const FileDifference& file : report.files) lines.push_back(file.text());
  lines.insert(lines.end(), report.warnings.begin(), report.warnings.end());
  return lines;
}

}  // namespace

std::string diff_page(const Path& old_path, const Path& new_path, const std::vector<TensorPair>& pairs,
                      const DiffReport& report, const Job& job) {
  std::unordered_map<std::string_view, const TensorDifference*> by_name;
  RankedDifferences moved;
  for (const TensorDifference& tensor : report.tensors) {
    by_name.emplace(tensor.name, &tensor);
    if (tensor.changed_elements > 0) moved.push_back(&tensor);
  }
  std::ranges::stable_sort(moved, difference_order("change"),
                           [](const TensorDifference* tensor) -> auto& { return *tensor; });

  std::vector<NamedFigure> changes;
  std::vector<NamedFigure> bytes;
  std::vector<double> changed_bytes;
  for (const TensorPair& pair : pairs) {
    const TensorDifference* found = by_name.contains(pair.name) ? by_name.at(pair.name) : nullptr;
    const bool is_compared = found == nullptr || found->elements > 0;
    if (is_compared) changes.push_back({pair.name, found == nullptr ? 0 : found->relative_error});
    bytes.push_back(
        {pair.name, static_cast<double>(stored_bytes_of(pair.new_side != nullptr ? *pair.new_side : *pair.old_side))});
    const double share = found == nullptr ? 0
                         : !is_compared
                             ? 1
                             : static_cast<double>(found->changed_elements) / static_cast<double>(found->elements);
    changed_bytes.push_back(bytes.back().value * share);
  }

  HtmlPage page(fmt::format("pt2 diff: {} to {}", shown_location(old_path), shown_location(new_path)),
                report.differs() ? fmt::format("Different: {} of {} tensors{}", count_text(report.tensors.size()),
                                               count_text(pairs.size()),
                                               !report.graph.empty()   ? ", and the graph"
                                               : !report.files.empty() ? ", and other files"
                                                                       : "")
                                 : fmt::format("No difference in {} tensors", count_text(pairs.size())),
                report.differs() ? HtmlPage::Tone::neutral : HtmlPage::Tone::good);
  page.remarks(remarks_on(report, moved));
  page.section("Change by layer",
               "The norm of each tensor's change over the norm of its old values. Point at a cell for its name.",
               heat_map(changes, "unchanged"));
  page.section("Moved most", "A tensor that was all zeros has an infinite relative change.", table_of_moved(moved));
  page.section("Size of the changes", "Counts by magnitude: the old values in grey, and their changes in blue.",
               change_histograms(pairs, moved, job));
  page.section("Where the bytes are", "The share that changed is blue. A tie counts under each of its names.",
               bytes_chart(bytes, changed_bytes));
  return page.finish();
}

}  // namespace pt2kit
