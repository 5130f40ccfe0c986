#include "cli/command.h"
#include "cli/inspect_text.h"
#include "cli/output.h"

namespace pt2 {
namespace {

class Inspect final : public CommandFor<pt2kit::InspectRequest> {
 public:
  void describe(Flags& flags) override {
    flags.describe("Show what an archive, a checkpoint or a delta holds",
                   "pt2 inspect model.pt2 --stats --only 'emb.*'");
  }

  bool writes_files() const override { return !request.options.html.empty(); }

 private:
  void print() const override {
    const pt2kit::InspectOptions& options = request.options;
    const bool filtered = !options.only.empty() || !options.exclude.empty();
    print_inspection(request.path, request.report,
                     {request.tensors || (filtered && !options.stats), options.stats, options.graph});
  }
};

}  // namespace

template <>
std::unique_ptr<Command> make_command<pt2kit::InspectRequest>() {
  return std::make_unique<Inspect>();
}

}  // namespace pt2
