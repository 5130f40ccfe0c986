#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {
namespace {

Json json_exact(const Number& number) {
  if (const auto* real = std::get_if<double>(&number)) return json_number(*real);
  return std::visit([](auto value) { return Json(value); }, number);
}

Json json_stats(const TensorStats& stats) {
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

Json json_tensor(const TensorInfo& tensor, bool with_stats) {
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
  json["scheme"] = tensor.scheme.empty() ? Json() : Json(tensor.scheme);
  json["parts"] = tensor.parts;
  if (with_stats) json["stats"] = tensor.stats ? json_stats(*tensor.stats) : Json();
  return json;
}

Json json_ports(const std::vector<PortInfo>& ports) {
  Json list = Json::array();
  for (const PortInfo& port : ports) {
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

Json json_model(const ModelInfo& model, const InspectOptions& options) {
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
  for (const GraphInfo& graph : model.graphs) json["graphs"].push_back({{"name", graph.name}, {"lines", graph.lines}});
  Json& tensors = json["tensors"] = Json::array();
  for (const TensorInfo& tensor : model.tensors) tensors.push_back(json_tensor(tensor, options.stats));
  return json;
}

}  // namespace

void InspectRequest::declare(OptionSet& set) {
  set.text("ARCHIVE", "", path, "An archive, a checkpoint, a delta or a channel", OptionSet::Times::required);
  set.flag("--tensors", tensors, "List every tensor");
  set.flag("--stats", options.stats, "Read the values: extremes, mean, NaNs, a histogram");
  set.flag("--graph", options.graph, "List the graph, its subgraphs and operator counts");
  set.html(options.html);
  set.selection(options.only, options.exclude);
  set.model(options.model);
  set.key(options.key);
}

void InspectRequest::run(const Execution& execution) { report = inspect(path, options, execution); }

Json InspectRequest::json() const {
  Json body = {{"kind", report.kind},         {"layout", report.layout},
               {"bytes", report.bytes},       {"version", report.version ? Json(*report.version) : Json()},
               {"modified", report.modified}, {"other_entries", report.other_entries},
               {"warnings", report.warnings}, {"delta", report.delta ? json_delta(*report.delta) : Json()},
               {"models", Json::array()}};
  for (const ModelInfo& model : report.models) body["models"].push_back(json_model(model, options));
  if (!report.versions.empty())
    body = json_joined(std::move(body),
                       {{"versions", Json::array()}, {"tags", Json::object()}, {"tag_history", Json::array()}});
  for (const VersionInfo& version : report.versions) {
    body["versions"].push_back({{"version", version.version},
                                {"number", version.number},
                                {"time", version.time},
                                {"delta_bytes", version.delta_bytes},
                                {"snapshot_bytes", version.snapshot_bytes},
                                {"meta", version.meta},
                                {"reverts", json_text(version.reverts)}});
    for (const std::string& name : version.tags) body["tags"][name] = version.version;
  }
  for (const TagMove& move : report.tag_history) {
    body["tag_history"].push_back(
        {{"tag", move.tag}, {"version", json_text(move.version)}, {"time", move.time}, {"meta", move.meta}});
  }
  return body;
}

}  // namespace pt2kit
