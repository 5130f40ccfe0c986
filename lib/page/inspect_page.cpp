#include <algorithm>
#include <cmath>

#include "formats/support/text.h"
#include "lib/page/charts.h"
#include "lib/page/pages.h"
#include "lib/text/figure_text.h"
#include "lib/text/history_text.h"

namespace pt2kit {
namespace {

struct Measured {
  std::string name;
  const TensorStats* stats;
  double peak;  // The largest finite magnitude.

  bool is_finite() const { return stats->nan + stats->infinite == 0; }
};

double peak_of(const TensorStats& stats) {
  const auto magnitude = [](const Number& number) {
    return std::visit([](auto value) { return std::abs(static_cast<double>(value)); }, number);
  };
  const double peak = std::max(magnitude(stats.finite_min), magnitude(stats.finite_max));
  return std::isnan(peak) ? 0 : peak;
}

Html value_histograms(std::span<const Measured> tensors) {
  Html charts;
  for (const Measured& tensor : tensors) {
    Magnitudes counts;
    for (size_t bin = 0; bin < tensor.stats->histogram.size(); ++bin) {
      const int power =
          std::min(std::ilogb(tensor.stats->histogram_edges[bin + 1]), std::numeric_limits<float>::max_exponent + 1);
      if (tensor.stats->histogram[bin] > 0) counts[power - 1] = tensor.stats->histogram[bin];
    }
    charts.add("{}", histogram(tensor.name, "largest magnitude " + figure_text(tensor.peak), {}, counts));
  }
  return tensors.empty() ? charts : Html().add("<div class='several'>{}</div>", charts);
}

Html table_of_values(std::span<const Measured> tensors) {
  std::vector<std::vector<std::string>> rows = {{"tensor", "NaN", "infinite", "largest magnitude", "mean", "std"}};
  for (const auto& [name, stats, peak] : tensors) {
    rows.push_back({name, count_text(stats->nan), count_text(stats->infinite), figure_text(peak),
                    figure_text(stats->finite_mean), figure_text(stats->finite_deviation)});
  }
  return html_table(rows);
}

void add_history(HtmlPage& page, const InspectReport& report) {
  constexpr size_t kMostRows = 100;
  if (report.versions.empty()) return;
  std::vector<std::vector<std::string>> versions{{"version", "entry", "published (UTC)", "stored", "remarks"}};
  for (auto version = report.versions.rbegin(); version != report.versions.rend(); ++version) {
    if (versions.size() > kMostRows && version->tags.empty()) continue;
    versions.push_back({version->version, std::to_string(version->number), short_time(version->time),
                        bytes_text(version->delta_bytes + version->snapshot_bytes), remarks_text(*version)});
  }
  page.section("Versions", "The newest come first. Every tagged version is listed.", html_table(versions));
  std::vector<std::vector<std::string>> moves{{"tag", "moved to", "moved (UTC)", "remarks"}};
  for (auto move = report.tag_history.rbegin(); move != report.tag_history.rend(); ++move)
    moves.push_back(
        {move->tag, move->version.value_or("(deleted)"), short_time(move->time), remarks_text({}, move->meta)});
  if (moves.size() > 1) page.section("Tags", "The newest moves come first.", html_table(moves));
}

}  // namespace

std::string inspect_page(const Path& path, const InspectReport& report) {
  std::vector<NamedFigure> bytes;
  std::vector<NamedFigure> peaks;
  std::vector<Measured> measured;
  std::vector<std::string> unsound;
  for (const ModelInfo& model : report.models) {
    for (const TensorInfo& tensor : model.tensors) {
      const std::string name = report.models.size() > 1 ? model.name + ":" + tensor.name : tensor.name;
      const uint64_t size = tensor.placeholder && !tensor.xl ? 0 : tensor.bytes;
      bytes.push_back({name, static_cast<double>(size)});
      // The size of an index says nothing of a model's health.
      if (!tensor.stats || (tensor.scheme.empty() && !std::holds_alternative<double>(tensor.stats->min))) continue;
      const Measured& one = measured.emplace_back(Measured{name, &*tensor.stats, peak_of(*tensor.stats)});
      peaks.push_back({name, one.is_finite() ? one.peak : one.stats->nan > 0 ? NAN : INFINITY});
      if (!one.is_finite()) unsound.push_back(name);
    }
  }
  std::ranges::stable_sort(measured, std::greater<>(), [](const Measured& one) {
    return std::tuple(one.stats->nan > 0, !one.is_finite(), one.peak);
  });
  const auto worst = [&](size_t most) {
    return std::span<const Measured>(measured).first(std::min(measured.size(), most));
  };

  const std::string size = fmt::format("{} tensors in {}", count_text(bytes.size()), bytes_text(report.bytes));
  HtmlPage page("pt2 inspect: " + shown_location(path),
                measured.empty()  ? size
                : unsound.empty() ? size + ", all finite"
                                  : fmt::format("{}; NaNs or infinities in {}", size, count_text(unsound.size())),
                measured.empty()  ? HtmlPage::Tone::neutral
                : unsound.empty() ? HtmlPage::Tone::good
                                  : HtmlPage::Tone::bad);
  std::vector<std::string> remarks = report.warnings;
  if (!unsound.empty()) remarks.insert(remarks.begin(), "Not finite: " + first_few(std::move(unsound)));
  if (measured.empty()) remarks.emplace_back("No floating values were read. --stats reads them.");
  page.remarks(remarks);
  add_history(page, report);
  page.section("Largest magnitude by layer", "Of each floating tensor. Point at a cell for its name.",
               heat_map(peaks, "all zeros"));
  page.section("Most extreme", "Those that are not finite come first. The other figures cover the finite values.",
               table_of_values(worst(10)));
  page.section("Size of their values",
               "Counts by magnitude, without the zeros. The first bar includes all smaller values.",
               value_histograms(worst(6)));
  page.section("Where the bytes are", "Tensors that share storage count under each of their names.",
               bytes_chart(bytes, {}));
  return page.finish();
}

}  // namespace pt2kit
