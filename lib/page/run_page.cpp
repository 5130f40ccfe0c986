#include <algorithm>

#include "lib/page/charts.h"
#include "lib/page/pages.h"
#include "lib/text/figure_text.h"

namespace pt2kit {
namespace {

std::string run_verdict(const RunOptions& options, const RunReport& report) {
  if (report.first_fault) return "Failed: a NaN or an infinity begins in " + module_text(report.first_fault->module);
  if (report.first_divergence) return "Failed: the first divergence is in " + module_text(*report.first_divergence);
  if (!report.passed()) return "Failed";
  return report.modules.empty() ? "Passed: every output is sound"
                                : fmt::format("Passed: all {} modules are within {}", count_text(report.modules.size()),
                                              options.forward.rtol);
}

Html table_of_modules(std::vector<NamedFigure> errors, double tolerance) {
  constexpr size_t kMostRows = 10;
  const auto is_within_tolerance = [&](const NamedFigure& error) { return error.value <= tolerance; };
  if (std::ranges::all_of(errors, is_within_tolerance)) {
    std::ranges::stable_sort(errors, is_worse, &NamedFigure::value);
  } else {
    std::erase_if(errors, is_within_tolerance);
  }
  std::vector<std::vector<std::string>> rows = {{"module", "relative error"}};
  for (size_t i = 0; i < std::min(errors.size(), kMostRows); ++i)
    rows.push_back({errors[i].name, figure_text(errors[i].value)});
  return html_table(rows);
}

Html table_of_outputs(const std::vector<RunOutput>& outputs) {
  constexpr size_t kMostRows = 10;
  std::vector<std::vector<std::string>> rows = {{"output", "dtype", "shape", "NaN", "infinite"}};
  for (size_t i = 0; i < std::min(outputs.size(), kMostRows); ++i) {
    rows.push_back({std::to_string(i), outputs[i].dtype, shape_text(outputs[i].shape), count_text(outputs[i].nan),
                    count_text(outputs[i].infinite)});
  }
  return html_table(rows);
}

}  // namespace

std::string run_page(const Path& archive, const RunOptions& options, const RunReport& report) {
  std::string title = "pt2 run: " + shown_location(archive);
  for (const Path& delta : options.deltas) title += " + " + shown_location(delta);
  if (!options.against.empty()) title += " against " + shown_location(options.against);
  HtmlPage page(title, run_verdict(options, report), report.passed() ? HtmlPage::Tone::good : HtmlPage::Tone::bad);
  page.remarks(report.failures);
  page.remarks(report.warnings);

  std::vector<NamedFigure> errors;
  for (const ModuleError& module : report.modules) errors.push_back({module_text(module.name), module.relative_error});
  const double tolerance = options.forward.rtol;
  page.section(
      "Error along the run",
      fmt::format("Each module's relative L2 error, in the order that they return. The dashed line is --rtol, {}.",
                  tolerance),
      order_chart(errors, tolerance));
  page.section("Error by layer", "Point at a cell for its name.", heat_map(errors, "equal"));
  page.section(report.first_divergence ? "First past the tolerance" : "Largest errors", "",
               table_of_modules(errors, tolerance));
  page.section("Outputs", count_text(report.outputs.size()) + " in all.", table_of_outputs(report.outputs));
  return page.finish();
}

}  // namespace pt2kit
