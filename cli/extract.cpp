#include "cli/change_report.h"
#include "cli/command.h"

namespace pt2 {
namespace {

class Extract final : public CommandFor<pt2kit::ExtractRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Write the weights as safetensors", "pt2 extract model.pt2 --dtype bfloat16 -o model.safetensors");
  }

 private:
  void print() const override { print_report(request.report, "extracted", request.output); }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::ExtractRequest>() {
  return std::make_unique<Extract>();
}

}  // namespace pt2
