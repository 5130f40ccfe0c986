#include "pt2kit/extract.h"

#include "cli/change_report.h"

namespace pt2 {
namespace {

class Extract final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.describe("Write the weights as safetensors", "pt2 extract model.pt2 --dtype bfloat16 -o model.safetensors");
    flags.text("ARCHIVE", "", source_, "A .pt2 file or its folder, or a checkpoint", Flags::Times::required);
    flags.text("-o,--output", "OUT", output_, "The file to write, or a folder to write it in", Flags::Times::required);
    flags.text("--dtype", "DTYPE", options_.dtype, "Cast floating tensors, apart from scalars");
    flags.option("--max-shard-size", "BYTES", "Split between tensors at this size, with an index",
                 Flags::Times::optional, [this](const std::string& size) {
                   options_.max_shard_bytes = std::max<uint64_t>(pt2kit::parse_size(size), 1);
                 });
    flags.saturate(options_.saturate);
    flags.name_rules(options_.names);
    flags.shard(options_.shard);
    flags.model(options_.model);
  }

  Status run(const Context& context) override {
    print_report(context, "extract", pt2kit::extract(source_, output_, options_, context.execution), "extracted",
                 output_);
    return Status::done;
  }

 private:
  std::filesystem::path source_;
  std::filesystem::path output_;
  pt2kit::ExtractOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_extract() { return std::make_unique<Extract>(); }

}  // namespace pt2
