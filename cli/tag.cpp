#include "cli/command.h"

namespace pt2 {
namespace {

class Tag final : public CommandFor<pt2kit::TagRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Name a version of a channel, for servers to follow",
                   "pt2 tag s3://models/policy stable 42 --if-at 41");
  }

 private:
  void print() const override {
    const pt2kit::TagReport& report = request.report;
    const std::string from = report.previous_version ? ", from " + *report.previous_version : "";
    if (!report.version) return say("{} is deleted{}", request.name, from);
    say("{} is version {}{}", request.name, *report.version, report.changed ? from : " already");
  }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::TagRequest>() {
  return std::make_unique<Tag>();
}

}  // namespace pt2
