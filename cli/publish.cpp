#include "cli/change_report.h"
#include "cli/command.h"

namespace pt2 {
namespace {

class Publish final : public CommandFor<pt2kit::PublishRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Add a version to a channel", "pt2 publish s3://models/policy checkpoint-42 --new-version 42");
  }

 private:
  void print() const override {
    const pt2kit::PublishReport& report = request.report;
    // The report leaves out tensors that were only compared.
    pt2kit::ChangeReport casts = report;
    std::erase_if(casts.changes,
                  [](const pt2kit::TensorChange& change) { return change.from == change.to && change.form != "lora"; });
    print_changes(casts, "cast");
    std::vector<std::string> parts;
    if (report.delta_bytes > 0)
      parts.push_back(fmt::format("{} changed, in a delta of {}", counted(report.values_changed, "value"),
                                  bytes_text(report.delta_bytes)));
    if (report.snapshot_bytes > 0) parts.push_back("a snapshot of " + bytes_text(report.snapshot_bytes));
    if (parts.empty())
      parts.emplace_back(report.published || request.version.dry_run ? "a revert, which stores no weights"
                                                                     : "the channel has it already");
    print_wrapped(
        report.published          ? "published  "
        : request.version.dry_run ? "dry run    "
                                  : "unchanged  ",
        fmt::format("version {} of {}: {}", report.version, pt2kit::shown_location(request.channel), listed(parts)));
  }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::PublishRequest>() {
  return std::make_unique<Publish>();
}

}  // namespace pt2
