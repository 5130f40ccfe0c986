#include "lib/page/charts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "lib/text/figure_text.h"
#include "pt2kit/error.h"

namespace pt2kit {
namespace {

constexpr double kChartWidth = 920;
constexpr double kLabelWidth = 310;
constexpr size_t kLabelLetters = 41;
constexpr double kRowHeight = 17;

struct Frame {
  double x;
  double y;
  double width;
  double height;
};

class Drawing {
 public:
  void box(std::string_view style, Frame at, const std::string& tip = {}) {
    shapes_.add("<rect class='{}' x='{:.1f}' y='{:.1f}' width='{:.1f}' height='{:.1f}'>", style, at.x, at.y, at.width,
                at.height);
    shapes_.add(tip.empty() ? "</rect>\n" : "<title>{}</title></rect>\n", shortened(tip, 300));
  }
  void text(std::string_view style, double x, double y, const std::string& words) {
    shapes_.add("<text class='{}' x='{:.1f}' y='{:.1f}'>{}</text>\n", style, x, y, words);
  }
  void label(double top, const std::string& name) {
    text("name end", kLabelWidth - 8, top + 12, shortened(printable(name), kLabelLetters));
  }
  void level(std::string_view style, double left, double right, double y) {
    shapes_.add("<line class='{0}' x1='{1:.1f}' x2='{2:.1f}' y1='{3:.1f}' y2='{3:.1f}'/>\n", style, left, right, y);
  }
  Html finish(double width, double height, const std::string& description) const {
    return Html().add("<svg viewBox='0 0 {:.0f} {:.0f}' role='img' aria-label='{}'>\n{}</svg>", width, height,
                      description, shapes_);
  }

 private:
  Html shapes_;
};

/// Spans the figures that are positive and finite, but no more than `decades`.
struct LogScale {
  double low = std::numeric_limits<double>::infinity();
  double high = -low;

  LogScale(const std::vector<NamedFigure>& figures, double decades) {
    for (const NamedFigure& figure : figures) include(figure.value);
    if (high < low) low = high = 0;
    low = std::clamp(low, high - decades, high - 1);
  }
  void include(double value) {
    if (!(value > 0) || std::isinf(value)) return;
    low = std::min(low, std::log10(value));
    high = std::max(high, std::log10(value));
  }
  /// A value's position on the scale, from 0 to 1.
  double position_of(double value) const {
    return !std::isfinite(value) ? 1 : value <= 0 ? 0 : std::clamp((std::log10(value) - low) / (high - low), 0.0, 1.0);
  }
};

constexpr int kShades = 6;

std::string shade_of(double value, const LogScale& scale) {
  if (!std::isfinite(value)) return "bad";
  return value <= 0 ? "none"
                    : fmt::format("h{}", std::min(static_cast<int>(scale.position_of(value) * kShades), kShades - 1));
}

void draw_legend(Drawing& drawing, double top, const LogScale& scale, const std::string& zero) {
  constexpr double kSwatch = 28;
  drawing.box("none", {kLabelWidth, top, 14, 14});
  drawing.text("faint", kLabelWidth + 19, top + 11, zero);
  const double left = kLabelWidth + 190;
  drawing.text("faint end", left - 5, top + 11, "≤ " + figure_text(std::pow(10, scale.low)));
  for (int shade = 0; shade < kShades; ++shade)
    drawing.box(fmt::format("h{}", shade), {left + shade * kSwatch, top, kSwatch, 14});
  drawing.text("faint", left + kShades * kSwatch + 5, top + 11, figure_text(std::pow(10, scale.high)));
  drawing.box("bad", {kChartWidth - 140, top, 14, 14});
  drawing.text("faint", kChartWidth - 121, top + 11, "NaN or infinite");
}

/// The worst of the figures that share a shape.
struct Worst {
  const NamedFigure* figure = nullptr;
  uint64_t count = 0;

  void add(const NamedFigure& other) {
    if (count++ == 0 || is_worse(other.value, figure->value)) figure = &other;
  }
  std::string tip() const {
    return fmt::format("{}: {}{}", figure->name, figure_text(figure->value),
                       count == 1 ? "" : ", the worst of " + count_text(count));
  }
};

}  // namespace

Html heat_map(const std::vector<NamedFigure>& figures, const std::string& zero) {
  constexpr size_t kMostRows = 28;
  constexpr int64_t kMostColumns = 48;
  if (figures.empty()) return {};
  const Families families = families_of(figures, kMostRows, [](double a, double b) { return is_worse(a, b) ? a : b; });
  const int64_t last_layer = std::ranges::max(families.layer).value_or(0);
  const int64_t per_column = last_layer / kMostColumns + 1;
  // The first column is for names that have no layer.
  std::map<std::pair<size_t, int64_t>, Worst> cells;
  for (size_t i = 0; i < figures.size(); ++i)
    cells[{families.family[i], families.layer[i] ? families.layer[i].value_or(0) / per_column + 1 : 0}].add(figures[i]);
  const int64_t columns = last_layer / per_column + 2;
  const double width = std::min(44.0, (kChartWidth - kLabelWidth - 20) / static_cast<double>(columns));
  const auto left_of = [&](int64_t column) { return kLabelWidth + static_cast<double>(column) * width; };
  const auto top_of = [](size_t row) { return static_cast<double>(row + 1) * kRowHeight; };

  Drawing drawing;
  const LogScale scale(figures, 6);
  const auto label_stride =
      static_cast<int64_t>(std::ceil(static_cast<double>(std::to_string(last_layer).size() + 1) * 8 / width));
  if (std::ranges::max(families.layer)) {
    drawing.text("faint end", kLabelWidth - 8, 12, "layer");
    for (int64_t column = 1; column < columns; column += label_stride)
      drawing.text("faint middle", left_of(column) + width / 2, 12, std::to_string((column - 1) * per_column));
  }
  for (size_t row = 0; row < families.labels.size(); ++row) drawing.label(top_of(row), families.labels[row]);
  for (const auto& [position, worst] : cells)
    drawing.box(shade_of(worst.figure->value, scale),
                {left_of(position.second), top_of(position.first), width - 1.5, kRowHeight - 1.5}, worst.tip());
  draw_legend(drawing, top_of(families.labels.size()) + 10, scale, zero);
  return drawing.finish(kChartWidth, top_of(families.labels.size()) + 28, "A heat map by layer");
}

Html bytes_chart(const std::vector<NamedFigure>& bytes, const std::vector<double>& highlighted) {
  constexpr size_t kMostBars = 8;
  struct Bar {
    std::string label;
    double bytes = 0;
    double highlighted = 0;
  };
  const Families families = families_of(bytes, kMostBars, [](double a, double b) { return a + b; });
  std::vector<Bar> bars;
  for (const std::string& label : families.labels) bars.push_back({label});
  double total = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    bars[families.family[i]].bytes += bytes[i].value;
    bars[families.family[i]].highlighted += highlighted.empty() ? 0 : highlighted[i];
    total += bytes[i].value;
  }
  if (total == 0) return {};
  std::ranges::stable_sort(bars, std::greater<>(), &Bar::bytes);
  Drawing drawing;
  const double per_byte = (kChartWidth - kLabelWidth - 150) / bars[0].bytes;
  double top = 0;
  for (const Bar& bar : bars) {
    const auto size = static_cast<uint64_t>(bar.bytes);
    drawing.label(top, bar.label);
    drawing.box("bar", {kLabelWidth, top, std::max(bar.bytes * per_byte, 1.0), kRowHeight - 2});
    if (bar.highlighted > 0)
      drawing.box("mark", {kLabelWidth, top, std::max(bar.highlighted * per_byte, 1.0), kRowHeight - 2});
    drawing.text("faint", kLabelWidth + bar.bytes * per_byte + 6, top + 12,
                 bytes_text(size) + ", " + percent_text(size, static_cast<uint64_t>(total)));
    top += kRowHeight + 2;
  }
  return drawing.finish(kChartWidth, top, "Bytes by name");
}

Html order_chart(const std::vector<NamedFigure>& figures, double limit) {
  constexpr size_t kMostBars = 280;
  constexpr Frame kPlot{56, 10, kChartWidth - 60, 170};
  if (figures.size() < 2) return {};
  LogScale scale(figures, 9);
  scale.include(limit);
  scale.low = std::floor(scale.low - 0.3);
  scale.high = std::ceil(scale.high);
  const auto y_of = [&](double value) { return kPlot.y + kPlot.height * (1 - scale.position_of(value)); };
  Drawing drawing;
  const int stride = static_cast<int>(scale.high - scale.low) / 6 + 1;
  for (auto power = static_cast<int>(scale.high); power >= static_cast<int>(scale.low); power -= stride) {
    drawing.level("", kPlot.x, kPlot.x + kPlot.width, y_of(std::pow(10, power)));
    drawing.text("faint end", kPlot.x - 6, y_of(std::pow(10, power)) + 4, figure_text(std::pow(10, power)));
  }
  std::vector<Worst> bars(std::min(figures.size(), kMostBars));
  for (size_t i = 0; i < figures.size(); ++i) bars[i * bars.size() / figures.size()].add(figures[i]);
  const double width = kPlot.width / static_cast<double>(bars.size());
  for (size_t i = 0; i < bars.size(); ++i) {
    const double value = bars[i].figure->value;
    const double top = std::min(y_of(value), kPlot.y + kPlot.height - 1.5);
    drawing.box(value <= limit ? "mark" : "bad",
                {kPlot.x + static_cast<double>(i) * width, top, width * 0.8, kPlot.y + kPlot.height - top},
                bars[i].tip());
  }
  drawing.level("limit", kPlot.x, kPlot.x + kPlot.width, y_of(limit));
  const double below = kPlot.y + kPlot.height + 16;
  drawing.text("faint", kPlot.x, below, shortened(figures.front().name, kLabelLetters));
  drawing.text("faint end", kPlot.x + kPlot.width, below, shortened(figures.back().name, kLabelLetters));
  return drawing.finish(kChartWidth, below + 6, "Errors in the order of the run");
}

Html histogram(const std::string& name, const std::string& caption, const Magnitudes& plain,
               const Magnitudes& highlighted) {
  constexpr Frame kPlot{4, 36, 288, 70};
  Magnitudes both = plain;
  both.insert(highlighted.begin(), highlighted.end());
  Drawing drawing;
  drawing.text("name", kPlot.x, 12, shortened(printable(name), 39));
  drawing.text("faint", kPlot.x, 27, caption);
  const double bottom = kPlot.y + kPlot.height;
  drawing.level("", kPlot.x, kPlot.x + kPlot.width, bottom);
  if (both.empty()) return drawing.finish(296, bottom + 20, name);
  const int first = both.begin()->first;
  const int end = both.rbegin()->first + 1;
  const double width = kPlot.width / (end - first);
  for (const auto& [style, series, share] :
       {std::tuple("bar", &plain, 0.9), std::tuple("mark", &highlighted, plain.empty() ? 0.9 : 0.5)}) {
    uint64_t tallest = 1;
    for (const auto& [power, count] : *series) tallest = std::max(tallest, count);
    for (const auto& [power, count] : *series) {
      // A lone outlier must still show.
      const double height = std::max(kPlot.height * static_cast<double>(count) / static_cast<double>(tallest), 2.0);
      drawing.box(style, {kPlot.x + (power - first + (1 - share) / 2) * width, bottom - height, width * share, height},
                  fmt::format("{} below {}", count_text(count), figure_text(std::ldexp(2.0, power))));
    }
  }
  drawing.text("faint", kPlot.x, bottom + 14, figure_text(std::ldexp(1.0, first)));
  drawing.text("faint end", kPlot.x + kPlot.width, bottom + 14, figure_text(std::ldexp(1.0, end)));
  return drawing.finish(296, bottom + 20, name);
}

}  // namespace pt2kit
