#include "cli/change_report.h"
#include "cli/command.h"
#include "cli/inspect_text.h"
#include "cli/output.h"

namespace pt2 {
namespace {

class MakeDelta final : public CommandFor<pt2kit::MakeDeltaRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Write the smallest exact patch from old weights to new",
                   "pt2 make-delta old.pt2 new.safetensors -o step.safetensors");
  }

 private:
  void print() const override {
    const pt2kit::MakeDeltaReport& report = request.report;
    say("wrote {}: {}, which is {} of the weights' {}", request.output.string(), bytes_text(report.bytes_written),
        percent_text(report.bytes_written, report.weight_bytes), bytes_text(report.weight_bytes));
    print_delta(report.delta, false);
    print_changes({.changes = report.quantized}, "quantized");
  }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::MakeDeltaRequest>() {
  return std::make_unique<MakeDelta>();
}

}  // namespace pt2
