#include "lib/commands/report_json.h"

#include <cmath>

#include "formats/support/clock.h"

namespace pt2kit {

Json json_object(std::initializer_list<JsonMember> members) {
  Json::object_t object;
  object.reserve(members.size());
  for (const auto& [key, value] : members) object.emplace_back(key, std::move(value));
  return Json(std::move(object));
}

Json json_joined(Json first, Json second) {
  first.get_ref<Json::object_t&>().reserve(first.size() + second.size());
  for (auto& [key, value] : second.get_ref<Json::object_t&>()) first[key] = std::move(value);
  return first;
}

Json json_number(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
}

Json json_delta(const DeltaInfo& delta) {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  Json tensors = Json::array();
  for (const DeltaTensorInfo& tensor : delta.tensors) {
    tensors.push_back(json_object({{"name", tensor.name},
                                   {"form", tensor.form},
                                   {"dtype", tensor.dtype},
                                   {"shape", tensor.shape},
                                   {"elements", tensor.elements},
                                   {"bytes", tensor.bytes}}));
  }
  return {{"base_version", or_null(delta.base_version)},
          {"version", or_null(delta.version)},
          {"base_hash", or_null(delta.base_hash)},
          {"result_hash", or_null(delta.result_hash)},
          {"files", delta.files},
          {"tensors", std::move(tensors)}};
}

Json json_changes(const ChangeReport& report, const std::filesystem::path& output) {
  Json changes = Json::array();
  for (const TensorChange& change : report.changes) {
    changes.push_back(json_object({{"model", change.model},
                                   {"name", change.name},
                                   {"source", change.source},
                                   {"source_name", change.source_name},
                                   {"form", change.form},
                                   {"from", change.from},
                                   {"to", change.to},
                                   {"elements", change.elements},
                                   {"max_error", json_number(change.max_error)},
                                   {"flushed_to_zero", change.flushed_to_zero},
                                   {"saturated", change.saturated},
                                   {"nan", change.nan},
                                   {"erased", change.erased},
                                   {"quantization", nullptr}}));
    if (change.scheme.empty()) continue;
    changes.back()["quantization"] = {{"scheme", change.scheme},
                                      {"recipe", change.recipe.empty() ? Json() : Json(change.recipe)},
                                      {"relative_error", json_number(change.relative_error)},
                                      {"erased_share", change.erased_share ? Json(*change.erased_share) : Json()}};
  }
  return json_object({{"bytes_written", report.bytes_written},
                      {"changes", std::move(changes)},
                      {"unused", report.unused},
                      {"unchanged", report.unchanged},
                      {"notes", report.notes},
                      {"warnings", report.warnings},
                      {"output", output.empty() ? Json() : Json(output.string())}});
}

namespace {

std::string text_of(std::string_view command, Json body, int indent) {
  constexpr int kFormatVersion = 1;
  const Json head = {{"format_version", kFormatVersion}, {"command", command.empty() ? Json() : Json(command)}};
  // The text is ASCII, so that no name can steer a terminal.
  return json_joined(head, std::move(body)).dump(indent, ' ', true, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string document_text(std::string_view command, Json body) { return text_of(command, std::move(body), 2); }

std::string event_time() { return time_text(time_now()); }

std::string event_text(std::string_view event, Json body) {
  return text_of("pull", json_joined({{"event", event}, {"time", event_time()}}, std::move(body)), -1);
}

}  // namespace pt2kit
