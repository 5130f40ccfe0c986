#include "cli/change_report.h"
#include "cli/command.h"
#include "cli/output.h"

namespace pt2 {
namespace {

class Materialize final : public CommandFor<pt2kit::MaterializeRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Fill placeholders, and move a model to its devices",
                   "pt2 materialize model.pt2 --weights checkpoint/ --device cuda -o ready.pt2");
  }

  bool writes_files() const override { return !request.output.empty(); }

 private:
  void print() const override {
    if (!request.output.empty()) return print_report(request.report, "filled", request.output);
    print_changes(request.report, "filled");
    std::vector<std::string> placements;
    uint64_t total = 0;
    for (const auto& [device, bytes] : request.bytes_by_device) {
      placements.push_back(fmt::format("{} on {}", bytes_text(bytes), device));
      total += bytes;
    }
    print_wrapped(
        "loaded     ",
        fmt::format("{} in {} ({}/s): {}", counted(request.tensor_count, "tensor"), seconds_text(request.seconds),
                    bytes_text(static_cast<uint64_t>(static_cast<double>(total) / request.seconds)),
                    listed(placements)));
    print_wrapped("wrote      ", "nothing: -o OUT writes an archive");
  }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::MaterializeRequest>() {
  return std::make_unique<Materialize>();
}

}  // namespace pt2
