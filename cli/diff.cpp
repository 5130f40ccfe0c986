#include <algorithm>

#include "cli/command.h"
#include "cli/output.h"

namespace pt2 {
namespace {

void print_differences(const pt2kit::DiffReport& report) {
  for (const std::string& line : report.graph) print_wrapped("graph     ", line);
  Table table("lrrrr", {"tensor", "elements", "rows", "largest error", "relative error"});
  bool has_rows = false;
  for (const pt2kit::TensorDifference& tensor : report.tensors) {
    const auto side = [](const std::string& dtype, const std::vector<int64_t>& shape) {
      return dtype.empty() ? "" : dtype + " " + shape_text(shape);
    };
    const std::string before = side(tensor.old_dtype, tensor.old_shape);
    const std::string after = side(tensor.new_dtype, tensor.new_shape);
    if (tensor.change != "changed") {
      print_wrapped(fmt::format("{:<10}", tensor.change),
                    tensor.name + ": " +
                        (before.empty() || before == after ? after
                         : after.empty()                   ? before
                                                           : fmt::format("{} to {}", before, after)));
    }
    if (tensor.changed_elements == 0) continue;
    has_rows = true;
    table.add({tensor.name, percent_text(tensor.changed_elements, tensor.elements),
               percent_text(tensor.changed_rows, tensor.rows), fmt::format("{:.3g}", tensor.max_error),
               fmt::format("{:.3g}", tensor.relative_error)});
  }
  if (has_rows) table.print();
  const auto agreeing = std::ranges::count_if(report.tensors, [](const pt2kit::TensorDifference& tensor) {
    return tensor.change == "retyped" && tensor.elements > 0 && tensor.changed_elements == 0;
  });
  if (agreeing > 0) say("the values agree in {}", counted(static_cast<uint64_t>(agreeing), "retyped tensor"));
  const uint64_t total = report.equal_tensors + report.tensors.size();
  print_line(report.differs() ? fmt::format("different: {} of {}{}", count_text(report.tensors.size()),
                                            counted(total, "tensor"), report.graph.empty() ? "" : ", and the graph")
                              : "no difference in " + counted(total, "tensor"));
}

class Diff final : public CommandFor<pt2kit::DiffRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Compare two archives or checkpoints; exit 1 if they differ",
                   "pt2 diff old.pt2 new.pt2 --atol 1e-6");
  }

  bool writes_files() const override { return false; }

 private:
  void print() const override { print_differences(request.report); }

  Status status() const override { return request.report.differs() ? Status::no : Status::done; }
};

}  // namespace

std::unique_ptr<Command> make_diff() { return std::make_unique<Diff>(); }

}  // namespace pt2
