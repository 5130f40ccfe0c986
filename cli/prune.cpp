#include "cli/command.h"

namespace pt2 {
namespace {

class Prune final : public CommandFor<pt2kit::PruneRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Give up a channel's old versions, and free their space", "pt2 prune s3://models/policy --keep 100");
  }

 private:
  void print() const override {
    const pt2kit::PruneReport& report = request.report;
    print_wrapped("kept       ", fmt::format("{}: version {} and later, and every tagged version; {} dropped",
                                             counted(report.versions_kept, "version"), report.oldest_version,
                                             count_text(report.versions_dropped)));
    if (report.bytes_written > 0) say("wrote      a snapshot of {}", bytes_text(report.bytes_written));
    say("deleted    {}, {}", counted(report.objects_deleted, "object"), bytes_text(report.bytes_deleted));
    if (report.bytes_waiting > 0)
      say("waiting    {}, which a prune deletes once the grace period has passed", bytes_text(report.bytes_waiting));
  }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::PruneRequest>() {
  return std::make_unique<Prune>();
}

}  // namespace pt2
