#pragma once

#include <map>
#include "lib/page/html.h"
#include "lib/page/layers.h"

namespace pt2kit {

// Each chart is an inline SVG, or is empty if there is nothing to draw. Where one shape stands for many figures it
// shows the worst.

/// A row for each family of names, and a column for each layer. `zero` is the word for a figure of 0.
Html heat_map(const std::vector<NamedFigure>& figures, const std::string& zero);

/// A bar for each family of names. `highlighted` is empty, or has the part of each figure to set off.
Html bytes_chart(const std::vector<NamedFigure>& bytes, const std::vector<double>& highlighted);

/// The figures in their order, on a scale of powers of ten, with a line at the limit.
Html order_chart(const std::vector<NamedFigure>& figures, double limit);

/// Counts by magnitude. The key k stands for the magnitudes from 2^k to 2^(k+1).
using Magnitudes = std::map<int, uint64_t>;

/// Each series is scaled to its own tallest bar. `highlighted` is drawn in front.
Html histogram(const std::string& name, const std::string& caption, const Magnitudes& plain,
               const Magnitudes& highlighted);

}  // namespace pt2kit
