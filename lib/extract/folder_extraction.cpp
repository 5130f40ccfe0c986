#include "lib/extract/folder_extraction.h"

#include "formats/checkpoint/components.h"
#include "formats/checkpoint/model_config.h"
#include "formats/support/text.h"
#include "lib/extract/dtype_choice.h"

namespace pt2kit {
namespace {

const char* file_name_for(const TensorSet& model) {
  const Json config = model.clues.contains("") ? model_config_of(model.clues.at("")) : Json();
  const bool is_of_diffusers = model.is_folder && config.contains("_diffusers_version");
  return is_of_diffusers ? "diffusion_pytorch_model.safetensors" : "model.safetensors";
}

void drop_quantization(Json& config) {
  for (const char* key : {"quantization_config", "compression_config"}) config.erase(key);
  if (member_or_null(config, "text_config").is_object()) drop_quantization(config["text_config"]);
}

}  // namespace

std::vector<ExtractedModel> plan_models(const Source& source, const ExtractOptions& options) {
  std::vector<ExtractedModel> models;
  if (source.set.components.empty()) {
    models.push_back({file_name_for(source.set), plan_extraction(source, options)});
    return models;
  }
  ExtractOptions for_component = options;
  for_component.names = {};
  for (const std::string& name : models_in(source.set)) {
    Source one{std::nullopt, model_of(source.set, name)};
    if (!models.empty()) one.set.warnings.clear();
    if (name != kMainModel) one.set.metadata.erase(kAdaptersKey);
    const auto component = std::ranges::find(source.set.components, name, &Component::name);
    const Path file = name == kMainModel       ? Path(file_name_for(one.set))
                      : component->is_folder() ? Path(name) / file_name_for(one.set)
                                               : Path(name);
    // Only transformers and diffusers read an index.
    const Json config = model_config_of(one.set.clues.at(""));
    models.push_back({file, plan_extraction(one, name == kMainModel ? options : for_component),
                      name == kMainModel || config.contains("model_type") || config.contains("_diffusers_version")});
  }
  return models;
}

ChangeReport judge_models(std::vector<ExtractedModel>& models, const ValueRules& rules) {
  ChangeReport all;
  for (auto& [file, extraction, may_be_sharded] : models) {
    judge(extraction, rules);
    ChangeReport& report = extraction.report;
    for (TensorChange& change : report.changes) {
      if (file.has_parent_path()) change.name.insert(0, file.parent_path().string() + ":");
      all.changes.push_back(std::move(change));
    }
    std::ranges::move(report.notes, std::back_inserter(all.notes));
    std::ranges::move(report.warnings, std::back_inserter(all.warnings));
    all.bytes_written += report.bytes_written;
  }
  return all;
}

Bytes extracted_file(const Path& name, const Bytes& content, const ExtractOptions& options) {
  if (options.dequantize && matches_any({"*quant*config.json", kRecipeName}, name.filename().string())) return nullptr;
  // from_pretrained builds the model in the config's dtype, which must be one that PyTorch computes in.
  const std::optional<DType> dtype = chosen_dtype(options.dtype);
  const bool sets_dtype = dtype && size_of(*dtype) > 1;
  if (name.filename() != kConfigName || (!sets_dtype && !options.dequantize)) return content;
  Json config = read_json(*content);
  if (!config.is_object()) return content;
  if (options.dequantize) drop_quantization(config);
  return memory_bytes(content->name(),
                      sets_dtype ? config_with_dtype(std::move(config), *dtype) : json_file_text(config));
}

}  // namespace pt2kit
