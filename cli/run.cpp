#include <algorithm>
#include <cmath>

#include "cli/command.h"
#include "cli/page.h"
#include "cli/runtime.h"

namespace pt2 {
namespace {

using pt2kit::ModuleError;
using pt2kit::RunReport;

/// The modules around the first one that exceeds the tolerance, or else the worst modules. The model itself is always
/// last.
std::vector<ModuleError> modules_to_show(std::vector<ModuleError> modules, double tolerance) {
  constexpr ptrdiff_t kMostModules = 12;
  constexpr ptrdiff_t kBefore = 3;
  const ModuleError whole = modules.back();
  modules.pop_back();
  const auto first =
      std::ranges::find_if(modules, [&](const ModuleError& module) { return !(module.relative_error <= tolerance); });
  if (first != modules.end()) {
    modules.erase(modules.begin(), first - std::min(kBefore, first - modules.begin()));
  } else {
    std::ranges::stable_sort(modules, std::greater<>(), &ModuleError::relative_error);
  }
  modules.resize(static_cast<size_t>(std::min(std::ssize(modules), kMostModules)));
  modules.push_back(whole);
  return modules;
}

void print_modules(const Page& page, const RunReport& report, double tolerance) {
  const std::vector<ModuleError> shown = modules_to_show(report.modules, tolerance);
  Table table("lrl", {report.first_divergence ? "module, in the order of the run" : "module, worst first",
                      "relative error", ""});
  for (const ModuleError& module : shown) {
    table.add({pt2kit::module_text(module.name), fmt::format("{:.3g}", module.relative_error),
               module.name == report.first_divergence ? "first divergence" : ""});
  }
  page.table(table);
  if (shown.size() < report.modules.size())
    page.text(fmt::format("that is {} of {}; --json and --html have them all", shown.size(),
                          counted(report.modules.size(), "module")));
}

class Run final : public SummaryCommand<pt2kit::RunRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Run a model once; exit 1 on a NaN, or if it differs from another",
                   "pt2 run model.pt2 --delta step.safetensors --against model.pt2 --rtol 0.01");
    declare_markdown(flags);
  }

  bool writes_files() const override {
    return !request.options.forward.save_outputs.empty() || !request.options.html.empty();
  }

  Status run(const Context& context) override {
    restart_with_runtime(context.arguments);
    return SummaryCommand::run(context);
  }

 private:
  void print() const override {
    constexpr size_t kMostOutputs = 8;
    const RunReport& report = request.report;
    const Page page(markdown);
    if (markdown) page.headline(verdict());
    if (markdown) print_failures(page);
    std::vector<std::string> outputs;
    for (const pt2kit::RunOutput& output : report.outputs)
      outputs.push_back(output.dtype + " " + shape_text(output.shape));
    page.text(fmt::format("{} in {}: {}", counted(outputs.size(), "output"), seconds_text(report.seconds),
                          listed(outputs, kMostOutputs)));
    if (!report.modules.empty()) print_modules(page, report, request.options.forward.rtol);
    if (!markdown) print_failures(page);
    if (!markdown) page.headline(verdict());
  }

  void print_failures(const Page& page) const {
    for (const std::string& failure : request.report.failures) page.text("failed: " + failure);
  }

  std::string verdict() const {
    const pt2kit::RunOptions& options = request.options;
    std::string model = pt2kit::shown_location(request.archive);
    for (const std::filesystem::path& delta : options.deltas) model += " + " + pt2kit::shown_location(delta);
    return fmt::format("{} {}{}", model, request.report.passed() ? "passed" : "failed",
                       options.against.empty()
                           ? ""
                           : fmt::format(" against {}, with --rtol {}", pt2kit::shown_location(options.against),
                                         options.forward.rtol));
  }

  Status status() const override { return request.report.passed() ? Status::done : Status::no; }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::RunRequest>() {
  return std::make_unique<Run>();
}

}  // namespace pt2
