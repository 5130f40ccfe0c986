#include "pt2kit/materialize.h"

#include <chrono>

#include "cli/change_report.h"
#include "cli/output.h"

namespace pt2 {
namespace {

class Materialize final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.describe("Fill placeholders, and move a model to its devices",
                   "pt2 materialize model.pt2 --weights checkpoint/ --device cuda -o ready.pt2");
    flags.text("ARCHIVE", "", archive_, "A .pt2 file or its folder", Flags::Times::required);
    flags.text("-o,--output", "OUT", output_, "Write an archive; without it, load and check the weights");
    flags.load_with_inputs(options_);
  }

  Status run(const Context& context) override {
    if (output_.empty()) {
      if (!options_.inputs.empty())
        fail_usage("--inputs replaces the sample inputs of a new archive, so it needs -o OUT");
      load(context);
    } else if (options_.shard.count != 0 || !options_.shard.tables.empty()) {
      fail_usage(
          "an archive's graph needs whole tables, so --shard cannot go with -o; 'pt2 extract --shard' writes a rank's "
          "rows");
    } else {
      print_report(context, "materialize", pt2kit::materialize(archive_, output_, options_, context.execution),
                   "filled", output_);
    }
    return Status::done;
  }

  bool writes_files() const override { return !output_.empty(); }

 private:
  void load(const Context& context) const {
    const auto start = std::chrono::steady_clock::now();
    const pt2kit::ResidentModel model(archive_, options_, context.execution);
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    pt2kit::ChangeReport report = model.load_report();
    const auto stats = model.stats();
    Json shards = Json::array();
    for (size_t i = 0; i < stats.size(); ++i) {
      const pt2kit::ResidentTensor& tensor = model.tensors()[i];
      if (const auto& found = stats[i]; found && found->nan > 0)
        report.warnings.push_back(
            fmt::format("{} holds {} on {}", tensor.name, counted(found->nan, "NaN"), tensor.device));
      if (!tensor.sharded) continue;
      shards.push_back({{"name", tensor.name},
                        {"first_row", tensor.first_row},
                        {"rows", tensor.shape[0]},
                        {"total_rows", tensor.total_rows}});
      report.notes.push_back(fmt::format("{}: {} of {}, from row {}", tensor.name, tensor.shape[0],
                                         counted(static_cast<uint64_t>(tensor.total_rows), "row"), tensor.first_row));
    }
    print_warnings(report.warnings);
    if (context.json) {
      Json body = json_changes(report);
      body.update({{"output", nullptr},
                   {"tensor_count", stats.size()},
                   {"bytes_by_device", model.bytes_by_device()},
                   {"seconds", seconds},
                   {"shards", std::move(shards)}});
      return print_json("materialize", std::move(body));
    }
    print_changes(report, "filled");
    std::vector<std::string> places;
    uint64_t total = 0;
    for (const auto& [device, bytes] : model.bytes_by_device()) {
      places.push_back(fmt::format("{} on {}", bytes_text(bytes), device));
      total += bytes;
    }
    print_wrapped("loaded     ",
                  fmt::format("{} in {} ({}/s): {}", counted(stats.size(), "tensor"), seconds_text(seconds),
                              bytes_text(static_cast<uint64_t>(static_cast<double>(total) / seconds)), listed(places)));
    print_wrapped("wrote      ", "nothing: -o OUT writes an archive");
  }

  std::filesystem::path archive_;
  std::filesystem::path output_;
  pt2kit::LoadOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_materialize() { return std::make_unique<Materialize>(); }

}  // namespace pt2
