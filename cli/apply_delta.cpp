#include <algorithm>
#include <array>

#include "cli/change_report.h"
#include "cli/command.h"
#include "cli/output.h"

namespace pt2 {
namespace {

class ApplyDelta final : public CommandFor<pt2kit::ApplyDeltaRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Change weights, cast to the dtypes that the target has",
                   "pt2 apply-delta model.pt2 step_42.safetensors -o patched.pt2");
  }

  bool writes_files() const override { return !request.dry_run; }

 private:
  void print() const override {
    const pt2kit::ChangeReport& report = request.report;
    if (request.dry_run) return print_report(report, "would set", {}, "nothing: this was a dry run");
    if (!request.in_place) return print_report(report, "set", request.output);
    print_report(report, "set", {},
                 report.bytes_written == 0
                     ? "no weights: it has these values already"
                     : fmt::format("{} in place, in {}", bytes_text(report.bytes_written), request.archive.string()));
  }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::ApplyDeltaRequest>() {
  return std::make_unique<ApplyDelta>();
}

}  // namespace pt2
