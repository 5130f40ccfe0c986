#include "pt2kit/apply_delta.h"

#include <algorithm>
#include <array>

#include "cli/change_report.h"
#include "cli/output.h"

namespace pt2 {
namespace {

class ApplyDelta final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.describe("Change weights, cast to the dtypes that the graph expects",
                   "pt2 apply-delta model.pt2 step_42.safetensors -o patched.pt2");
    flags.text("ARCHIVE", "", archive_, "A .pt2 file or its folder", Flags::Times::required);
    flags.list("DELTA", "", deltas_, "Checkpoints, deltas or LoRA folders, applied in order",
               Flags::Times::at_least_once);
    flags.text("-o,--output", "OUT", output_, "Write a new archive");
    flags.flag("--in-place", in_place_, "Change the archive itself, under a journal");
    flags.flag("--dry-run", dry_run_, "Check everything, and write nothing");
    flags.delta(options_);
  }

  Status run(const Context& context) override {
    if (std::ranges::count(std::array{!output_.empty(), in_place_, dry_run_}, true) != 1)
      fail_usage("give one of -o OUT, --in-place and --dry-run");
    if (dry_run_) {
      const auto report = pt2kit::check_delta(archive_, deltas_, options_, context.execution);
      print_report(context, "apply-delta", report, "would set", {}, "nothing: this was a dry run");
    } else if (in_place_) {
      const auto report = pt2kit::apply_delta_in_place(archive_, deltas_, options_, context.execution);
      print_report(context, "apply-delta", report, "set", archive_,
                   report.bytes_written == 0
                       ? "nothing: the archive has these values already"
                       : fmt::format("{} in place, in {}", bytes_text(report.bytes_written), archive_.string()));
    } else {
      const auto report = pt2kit::apply_delta(archive_, deltas_, output_, options_, context.execution);
      print_report(context, "apply-delta", report, "set", output_);
    }
    return Status::done;
  }

  bool writes_files() const override { return !dry_run_; }

 private:
  std::filesystem::path archive_;
  pt2kit::DeltaPaths deltas_;
  std::filesystem::path output_;
  pt2kit::DeltaOptions options_;
  bool in_place_ = false;
  bool dry_run_ = false;
};

}  // namespace

std::unique_ptr<Command> make_apply_delta() { return std::make_unique<ApplyDelta>(); }

}  // namespace pt2
