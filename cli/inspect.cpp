#include "cli/command.h"
#include "cli/inspect_text.h"
#include "cli/json_output.h"
#include "cli/output.h"

namespace pt2 {
namespace {

Json json_exact(const pt2kit::Number& number) {
  if (const auto* real = std::get_if<double>(&number)) return json_number(*real);
  return std::visit([](auto value) { return Json(value); }, number);
}

Json json_stats(const pt2kit::TensorStats& stats) {
  Json edges = Json::array();
  for (const double edge : stats.histogram_edges) edges.push_back(json_number(edge));
  return {{"min", json_exact(stats.min)},
          {"max", json_exact(stats.max)},
          {"mean", json_number(stats.mean)},
          {"std", json_number(stats.deviation)},
          {"nan", stats.nan},
          {"inf", stats.infinite},
          {"zeros", stats.zeros},
          {"finite_min", json_exact(stats.finite_min)},
          {"finite_max", json_exact(stats.finite_max)},
          {"finite_mean", json_number(stats.finite_mean)},
          {"finite_std", json_number(stats.finite_deviation)},
          {"histogram", {{"edges", std::move(edges)}, {"counts", stats.histogram}}}};
}

Json json_tensor(const pt2kit::TensorInfo& tensor, bool with_stats) {
  Json json = {{"name", tensor.name},
               {"kind", tensor.kind},
               {"dtype", tensor.dtype},
               {"shape", tensor.shape},
               {"strides", tensor.strides},
               {"device", tensor.device},
               {"bytes", tensor.bytes},
               {"placeholder", tensor.placeholder},
               {"xl", tensor.xl},
               {"entries", tensor.entries},
               {"shares_storage_with", tensor.shares_storage_with.empty() ? Json() : Json(tensor.shares_storage_with)},
               {"note", tensor.note.empty() ? Json() : Json(tensor.note)}};
  if (with_stats) json["stats"] = tensor.stats ? json_stats(*tensor.stats) : Json();
  return json;
}

Json json_ports(const std::vector<pt2kit::PortInfo>& ports) {
  Json list = Json::array();
  for (const pt2kit::PortInfo& port : ports) {
    if (port.dtype.empty()) {
      list.push_back({{"name", port.name}, {"value", port.value}});
      continue;
    }
    Json shape = Json::array();
    for (const std::string& size : port.shape) {
      const Json number = Json::parse(size, nullptr, false);
      shape.push_back(number.is_number_integer() ? number : Json(size));
    }
    list.push_back({{"name", port.name}, {"dtype", port.dtype}, {"shape", std::move(shape)}, {"device", port.device}});
  }
  return list;
}

Json json_model(const pt2kit::ModelInfo& model, const pt2kit::InspectOptions& options) {
  Json json = {
      {"name", model.name},        {"torch_version", model.torch_version}, {"schema_version", model.schema_version},
      {"devices", model.devices},  {"inputs", json_ports(model.inputs)},   {"outputs", json_ports(model.outputs)},
      {"symbols", model.symbols},  {"sample_inputs", model.sample_inputs}, {"weight_bytes", model.weight_bytes},
      {"nodes", model.node_count}, {"operators", model.operators},         {"compiled", nullptr}};
  if (const auto& code = model.compiled) {
    json["compiled"] = {{"device", code->device},
                        {"target", code->target},
                        {"loader", code->loader},
                        {"weight_homes", code->weight_homes}};
  }
  if (options.graph) json["graphs"] = Json::array();
  for (const pt2kit::GraphInfo& graph : model.graphs)
    json["graphs"].push_back({{"name", graph.name}, {"lines", graph.lines}});
  Json& tensors = json["tensors"] = Json::array();
  for (const pt2kit::TensorInfo& tensor : model.tensors) tensors.push_back(json_tensor(tensor, options.stats));
  return json;
}

class Inspect final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.describe("Show what an archive, a checkpoint or a delta holds",
                   "pt2 inspect model.pt2 --stats --only 'emb.*'");
    flags.text("ARCHIVE", "", path_, "A .pt2 file or its folder, a checkpoint, or a delta", Flags::Times::required);
    flags.flag("--tensors", tensors_, "List every tensor");
    flags.flag("--stats", options_.stats, "Read the values: extremes, mean, NaNs, a histogram");
    flags.flag("--graph", options_.graph, "List the graph, its subgraphs and operator counts");
    flags.selection(options_.only, options_.exclude);
    flags.model(options_.model);
    flags.key(options_.key);
  }

  Status run(const Context& context) override {
    const pt2kit::InspectReport report = pt2kit::inspect(path_, options_, context.execution);
    print_warnings(report.warnings);
    if (!context.json) {
      const bool filtered = !options_.only.empty() || !options_.exclude.empty();
      print_inspection(path_, report, {tensors_ || (filtered && !options_.stats), options_.stats, options_.graph});
      return Status::done;
    }
    Json body = {{"kind", report.kind},         {"layout", report.layout},
                 {"bytes", report.bytes},       {"version", report.version ? Json(*report.version) : Json()},
                 {"modified", report.modified}, {"other_entries", report.other_entries},
                 {"warnings", report.warnings}, {"delta", report.delta ? json_delta(*report.delta) : Json()},
                 {"models", Json::array()}};
    for (const pt2kit::ModelInfo& model : report.models) body["models"].push_back(json_model(model, options_));
    print_json("inspect", std::move(body));
    return Status::done;
  }

  bool writes_files() const override { return false; }

 private:
  std::filesystem::path path_;
  pt2kit::InspectOptions options_;
  bool tensors_ = false;
};

}  // namespace

std::unique_ptr<Command> make_inspect() { return std::make_unique<Inspect>(); }

}  // namespace pt2
