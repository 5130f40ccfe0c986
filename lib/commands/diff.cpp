#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {

void DiffRequest::declare(OptionSet& set) {
  set.text("OLD", "", old_path, "An archive or a checkpoint", OptionSet::Times::required);
  set.text("NEW", "", new_path, "An archive or a checkpoint", OptionSet::Times::required);
  set.number("--atol", options.atol, "Compare values, not bits, with this absolute tolerance");
  set.number("--rtol", options.rtol, "Compare values, not bits, with this relative tolerance");
  set.text("--sort", "KEY", options.sort, "change, max_error, changed_elements or name");
  set.html(options.html);
  set.name_rules(options.names);
  set.allow(options.allow);
  set.model(options.model);
}

void DiffRequest::run(const Execution& execution) { report = diff(old_path, new_path, options, execution); }

Json DiffRequest::json() const {
  Json tensors = Json::array();
  for (const TensorDifference& tensor : report.tensors) {
    const auto side = [](const std::string& dtype, const std::vector<int64_t>& shape) {
      return dtype.empty() ? Json() : Json{{"dtype", dtype}, {"shape", shape}};
    };
    tensors.push_back({{"name", tensor.name},
                       {"change", tensor.change},
                       {"old", side(tensor.old_dtype, tensor.old_shape)},
                       {"new", side(tensor.new_dtype, tensor.new_shape)},
                       {"elements", tensor.elements},
                       {"changed_elements", tensor.changed_elements},
                       {"rows", tensor.rows},
                       {"changed_rows", tensor.changed_rows},
                       {"max_error", json_number(tensor.max_error)},
                       {"relative_error", json_number(tensor.relative_error)}});
  }
  Json files = Json::array();
  for (const FileDifference& file : report.files)
    files.push_back({{"name", file.name}, {"change", file.change}, {"settings", file.settings}});
  return {{"differs", report.differs()}, {"equal_tensors", report.equal_tensors}, {"graph", report.graph},
          {"files", std::move(files)},   {"warnings", report.warnings},           {"tensors", std::move(tensors)}};
}

}  // namespace pt2kit
