#include <algorithm>

#include <span>
#include "cli/command.h"
#include "cli/output.h"
#include "cli/page.h"

namespace pt2 {
namespace {

using pt2kit::DiffReport;
using pt2kit::TensorDifference;

std::string types_of(const TensorDifference& tensor) {
  const auto side = [](const std::string& dtype, const std::vector<int64_t>& shape) {
    return dtype.empty() ? "" : dtype + " " + shape_text(shape);
  };
  const std::string before = side(tensor.old_dtype, tensor.old_shape);
  const std::string after = side(tensor.new_dtype, tensor.new_shape);
  return before.empty() || before == after ? after : after.empty() ? before : fmt::format("{} to {}", before, after);
}

std::optional<Table> table_of(std::span<const TensorDifference> tensors) {
  if (std::ranges::none_of(tensors, &TensorDifference::changed_elements)) return std::nullopt;
  Table table("lrrrr", {"tensor", "elements", "rows", "largest error", "relative error"});
  for (const TensorDifference& tensor : tensors) {
    if (tensor.changed_elements == 0) continue;
    table.add({tensor.name, percent_text(tensor.changed_elements, tensor.elements),
               percent_text(tensor.changed_rows, tensor.rows), fmt::format("{:.3g}", tensor.max_error),
               fmt::format("{:.3g}", tensor.relative_error)});
  }
  return table;
}

std::string verdict_of(const DiffReport& report) {
  const uint64_t total = report.equal_tensors + report.tensors.size();
  return report.differs() ? fmt::format("different: {} of {}{}{}", count_text(report.tensors.size()),
                                        counted(total, "tensor"), report.graph.empty() ? "" : ", and the graph",
                                        report.files.empty() ? "" : ", and " + counted(report.files.size(), "file"))
                          : "no difference in " + counted(total, "tensor");
}

void print_differences(const DiffReport& report) {
  for (const std::string& line : report.graph) print_wrapped("graph     ", line);
  for (const pt2kit::FileDifference& file : report.files) print_wrapped("file      ", file.text());
  for (const TensorDifference& tensor : report.tensors) {
    if (tensor.change != "changed")
      print_wrapped(fmt::format("{:<10}", tensor.change), tensor.name + ": " + types_of(tensor));
  }
  if (const auto table = table_of(report.tensors)) table->print();
  const auto agreeing = std::ranges::count_if(report.tensors, [](const TensorDifference& tensor) {
    return tensor.change == "retyped" && tensor.elements > 0 && tensor.changed_elements == 0;
  });
  if (agreeing > 0) say("the values agree in {}", counted(static_cast<uint64_t>(agreeing), "retyped tensor"));
  print_line(verdict_of(report));
}

/// Prints a summary that is short enough for a comment on a pull request, whatever the model.
void print_summary(const DiffReport& report) {
  constexpr size_t kMostLines = 20;
  const Page page(true);
  page.headline(verdict_of(report));
  const auto graph = std::span(report.graph).first(std::min(report.graph.size(), kMostLines));
  const auto tensors = std::span(report.tensors).first(std::min(report.tensors.size(), kMostLines));
  const auto files = std::span(report.files).first(std::min(report.files.size(), kMostLines));
  for (const std::string& line : graph) page.text("graph: " + line);
  for (const pt2kit::FileDifference& file : files) page.text(file.text());
  for (const TensorDifference& tensor : tensors) {
    if (tensor.change != "changed") page.text(fmt::format("{} {}: {}", tensor.change, tensor.name, types_of(tensor)));
  }
  if (const auto table = table_of(tensors)) page.table(*table);
  if (const size_t rest = report.graph.size() + report.files.size() + report.tensors.size() - graph.size() -
                          files.size() - tensors.size();
      rest > 0)
    page.text("and " + counted(rest, "more difference"));
}

class Diff final : public SummaryCommand<pt2kit::DiffRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Compare two archives or checkpoints; exit 1 if they differ",
                   "pt2 diff old.pt2 new.pt2 --sort change");
    declare_markdown(flags);
  }

  bool writes_files() const override { return !request.options.html.empty(); }

  Status run(const Context& context) override {
    if (markdown && request.options.sort.empty()) request.options.sort = "change";
    return SummaryCommand::run(context);
  }

 private:
  void print() const override { markdown ? print_summary(request.report) : print_differences(request.report); }

  Status status() const override { return request.report.differs() ? Status::no : Status::done; }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::DiffRequest>() {
  return std::make_unique<Diff>();
}

}  // namespace pt2
