#include <chrono>
#include "formats/support/fail.h"
#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {
namespace {

void load_and_check(MaterializeRequest& request, const Execution& execution) {
  const auto start = std::chrono::steady_clock::now();
  const ResidentModel model(request.archive, request.options, execution);
  request.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  request.tensor_count = model.tensors().size();
  request.bytes_by_device = model.bytes_by_device();
  ChangeReport& report = request.report = model.load_report();
  for (const ResidentTensor& tensor : model.tensors()) {
    if (!tensor.sharded) continue;
    request.shards.push_back({{"name", tensor.name},
                              {"first_row", tensor.first_row},
                              {"rows", tensor.shape[0]},
                              {"total_rows", tensor.total_rows}});
    report.notes.push_back(fmt::format("{}: {} of {} rows, from row {}", tensor.name, tensor.shape[0],
                                       tensor.total_rows, tensor.first_row));
  }
}

}  // namespace

void MaterializeRequest::declare(OptionSet& set) {
  set.text("ARCHIVE", "", archive, "An archive; without -o, a checkpoint too", OptionSet::Times::required);
  set.text("-o,--output", "OUT", output, "Write an archive; without it, load and check the weights");
  set.load(options);
  set.shard(options.shard);
  set.text("--inputs", "FILE", options.inputs, "Replace the sample inputs");
}

void MaterializeRequest::run(const Execution& execution) {
  if (output.empty()) {
    if (!options.inputs.empty()) fail_usage("--inputs replaces the sample inputs of a new archive, so it needs -o OUT");
    return load_and_check(*this, execution);
  }
  if (options.shard.count != 0 || !options.shard.tables.empty())
    fail_usage(
        "an archive's graph needs whole tables, so --shard cannot go with -o; 'pt2 extract --shard' writes a rank's "
        "rows");
  report = materialize(archive, output, options, execution);
}

Json MaterializeRequest::json() const {
  Json body = json_changes(report, output);
  if (output.empty())
    body.update({{"tensor_count", tensor_count},
                 {"bytes_by_device", bytes_by_device},
                 {"seconds", seconds},
                 {"shards", shards}});
  return body;
}

}  // namespace pt2kit
