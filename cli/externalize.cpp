#include "cli/change_report.h"
#include "cli/command.h"
#include "cli/output.h"

namespace pt2 {
namespace {

class Externalize final : public CommandFor<pt2kit::ExternalizeRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Move large tensors to xl weights, and leave placeholders",
                   "pt2 externalize model.pt2 --match 'emb.*' -o xl.pt2");
  }

 private:
  void print() const override {
    const std::string both = fmt::format("{} and {} ({} together)", request.output.string(),
                                         request.options.to.string(), bytes_text(request.report.bytes_written));
    print_report(request.report, "moved", request.output, request.options.to.empty() ? "" : both);
  }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::ExternalizeRequest>() {
  return std::make_unique<Externalize>();
}

}  // namespace pt2
