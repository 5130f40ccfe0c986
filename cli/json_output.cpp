#include "cli/json_output.h"

#include <cmath>
#include <cstdio>

#include "cli/progress.h"

namespace pt2 {

Json json_number(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
}

Json json_delta(const pt2kit::DeltaInfo& delta) {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  Json tensors = Json::array();
  for (const pt2kit::DeltaTensorInfo& tensor : delta.tensors) {
    tensors.push_back({{"name", tensor.name},
                       {"form", tensor.form},
                       {"dtype", tensor.dtype},
                       {"shape", tensor.shape},
                       {"elements", tensor.elements},
                       {"bytes", tensor.bytes}});
  }
  return {{"base_version", or_null(delta.base_version)},
          {"version", or_null(delta.version)},
          {"base_hash", or_null(delta.base_hash)},
          {"result_hash", or_null(delta.result_hash)},
          {"tensors", std::move(tensors)}};
}

void print_json(std::string_view command, Json body) {
  constexpr int kFormatVersion = 1;
  Json document = {{"format_version", kFormatVersion}, {"command", command.empty() ? Json() : Json(command)}};
  document.get_ref<Json::object_t&>().reserve(body.size() + 2);
  for (auto& [key, value] : body.get_ref<Json::object_t&>()) document[key] = std::move(value);
  // In ASCII, so that no name can steer a terminal.
  const std::string text = document.dump(2, ' ', true, Json::error_handler_t::replace) + "\n";
  clear_progress();
  std::fwrite(text.data(), 1, text.size(), stdout);
}

}  // namespace pt2
