#include "pt2kit/externalize.h"

#include "cli/change_report.h"
#include "cli/output.h"

namespace pt2 {
namespace {

class Externalize final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.describe("Move large tensors to xl weights, and leave placeholders",
                   "pt2 externalize model.pt2 --match 'emb.*' -o xl.pt2");
    flags.text("ARCHIVE", "", archive_, "A .pt2 file or its folder", Flags::Times::required);
    flags.text("-o,--output", "OUT", output_, "The archive to write", Flags::Times::required);
    flags.option("--min-size", "BYTES", "Move tensors this large; with no --match, 16MiB", Flags::Times::optional,
                 [this](const std::string& size) { options_.min_bytes = pt2kit::parse_size(size); });
    flags.list("--match", "GLOB", options_.match, "Move the tensors that match");
    flags.text("--to", "FILE", options_.to, "Move them to a safetensors file instead");
    flags.model(options_.model);
  }

  Status run(const Context& context) override {
    const auto report = pt2kit::externalize(archive_, output_, options_, context.execution);
    const std::string both = fmt::format("{} and {} ({} together)", output_.string(), options_.to.string(),
                                         bytes_text(report.bytes_written));
    print_report(context, "externalize", report, "moved", output_, options_.to.empty() ? "" : both);
    return Status::done;
  }

 private:
  std::filesystem::path archive_;
  std::filesystem::path output_;
  pt2kit::ExternalizeOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_externalize() { return std::make_unique<Externalize>(); }

}  // namespace pt2
