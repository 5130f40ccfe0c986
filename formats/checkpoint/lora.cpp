#include "formats/checkpoint/lora.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/checkpoint/checkpoint.h"
#include "formats/io/json.h"

#include "formats/checkpoint/lora_parameters.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr std::string_view kLoraConfigName = "adapter_config.json";

std::string base_model_name(std::string name) {
  if (constexpr std::string_view kPrefix = "base_model.model."; name.starts_with(kPrefix))
    name.erase(0, kPrefix.size());
  if (is_lora_factor(name)) return name;
  for (const std::string_view wrapper : {".base_layer.", ".modules_to_save."}) {
    for (size_t at = 0; (at = name.rfind(wrapper)) != std::string::npos;) name.erase(at + 1, wrapper.size() - 1);
  }
  return name;
}

/// Files a tensor under its module if the tensor is a LoRA factor.
bool take_factor(const NamedTensor& item, std::map<std::string, LoraPair>& pairs) {
  for (const std::string_view suffix : {".lora_A.weight", ".lora_B.weight", ".lora_embedding_A", ".lora_embedding_B"}) {
    if (!item.name.ends_with(suffix)) continue;
    if (!item.unreadable.empty() || !is_floating(item.tensor.dtype))
      fail_invalid("{} is not a tensor of floats", printable(item.name));
    LoraPair& pair = pairs[item.name.substr(0, item.name.size() - suffix.size())];
    (suffix.find("_A") != std::string_view::npos ? pair.a : pair.b) = item.tensor;
    pair.is_embedding = suffix.find("embedding") != std::string_view::npos;
    return true;
  }
  if (is_lora_factor(item.name)) {
    refuse("{} is part of {}, which is not supported", printable(item.name),
           item.name.find("magnitude") != std::string::npos ? "DoRA" : "a variant of LoRA");
  }
  return false;
}

void check_factors(const std::string& module, const LoraPair& pair, double rank) {
  if (pair.b.shape.size() > 2 && static_cast<double>(pair.a.shape[0]) == rank && pair.b.shape[1] < pair.a.shape[0])
    refuse("{} is a grouped convolution, whose adapter is no sum that could be merged", printable(module));
  if (rank < 1 || static_cast<double>(pair.a.shape[0]) != rank || pair.b.shape[1] != pair.a.shape[0] ||
      pair.b.count() != pair.b.shape[0] * pair.b.shape[1]) {
    fail_invalid("{}: the config gives rank {}, but A is {} and B is {}", printable(module), rank,
                 shape_text(pair.a.shape), shape_text(pair.b.shape));
  }
}

/// Gives each module's pair the name of its weight and its scale.
std::vector<LoraPair> finished_pairs(std::map<std::string, LoraPair> pairs, const Json& config) {
  const ModuleSetting ranks(config, "r", "rank_pattern");
  const ModuleSetting alphas(config, "lora_alpha", "alpha_pattern");
  const TargetParameters parameters(config);
  std::map<std::string, size_t> wrappers;
  for (const auto& [module, pair] : pairs) ++wrappers[wrapped_module(module)];
  std::vector<LoraPair> finished;
  for (auto& [module, pair] : pairs) {
    if (pair.a.shape.size() < 2 || pair.b.shape.size() < 2)
      fail_invalid("{} lacks its A or its B matrix", printable(module));
    const bool is_plain = static_cast<double>(pair.a.shape[0]) == ranks.of(module);
    const std::string parameter = parameters.parameter_of(module, wrappers.at(wrapped_module(module)), is_plain);
    const std::string& key = parameter.empty() ? module : parameter;
    const double rank = ranks.of(key);
    if (!parameter.empty() && rank == std::trunc(rank) && std::abs(rank) <= INT32_MAX)
      parameters.unfold(pair, static_cast<int64_t>(rank));
    if (!pair.is_stacked()) check_factors(module, pair, rank);
    pair.name = parameter.empty() ? module + ".weight" : parameter;
    pair.scale = static_cast<float>(alphas.of(key) / (is_set(config, "use_rslora") ? std::sqrt(rank) : rank));
    finished.push_back(std::move(pair));
  }
  return finished;
}

Path folder_of(const Path& path, const InputFiles& files) {
  const bool is_part = !files.is_folder(path) &&
                       (path.filename() == kLoraConfigName || path.filename().string().starts_with("adapter_model"));
  return is_part ? parent_folder(path) : path;
}

/// The adapter's weights file: the one that is named, or else the one that PEFT would load.
Path weights_file(const Path& path, const InputFiles& files) {
  if (!files.is_folder(path) && path.filename() != kLoraConfigName) return path;
  const Path usual = folder_of(path, files) / "adapter_model.safetensors";
  const Path pickled = folder_of(path, files) / "adapter_model.bin";
  return !files.is_present(usual) && files.is_present(pickled) ? pickled : usual;
}

/// Some trainers save the layers that they trained whole in a file of their own, as LLaVA does its projector.
void doubt_weights_beside(const Path& folder, const InputFiles& files, TensorSet& set) {
  for (const Path& path : files.list(folder)) {
    const std::string name = path.filename().string();
    // accelerate's FSDP checkpoint holds the adapter a second time.
    if (is_trainer_state(name) || matches_any({"adapter_model*", "pytorch_model_fsdp*"}, name)) continue;
    if (!matches_any({"*.safetensors", "*.bin", "*.pt", "*.pth"}, name)) continue;
    set.doubts.push_back({Check::adapter_beside,
                          fmt::format("{}: it holds weights beside the adapter, and they would be left out", name),
                          fmt::format("Give each file as a delta of its own: the weights first, and then {}.",
                                      weights_file(folder, files).string())});
  }
}

}  // namespace

Shape LoraPair::product_shape() const {
  Shape shape = a.shape;
  const size_t axis = is_stacked() ? 1 : 0;
  shape[axis] = b.shape[axis];
  return shape;
}

bool is_lora(const Path& path, const InputFiles& files) {
  if (!files.is_present(folder_of(path, files) / kLoraConfigName)) return false;
  const auto has = [&](const char* name) { return files.is_present(path / name); };
  return !files.is_folder(path) || std::ranges::none_of(std::array{"model.safetensors", "model.safetensors.index.json",
                                                                   "pytorch_model.bin", "pytorch_model.bin.index.json"},
                                                        has);
}

void doubt_adapter_beside(const Path& weights, const InputFiles& files, TensorSet& set) {
  const Path config = parent_folder(weights) / kLoraConfigName;
  if (weights.filename().native().starts_with("adapter_model") || !files.is_present(config)) return;
  set.doubts.push_back(
      {Check::adapter_beside,
       fmt::format("{}: transformers would apply this adapter to the weights beside it", config.string()),
       "Move adapter_config.json and adapter_model.* into a folder of their own, and give that as a delta after the "
       "weights."});
}

LoraAdapter read_lora(const Path& path, Reading reading) {
  const Path folder = folder_of(path, reading.files);
  const Json config = read_json(*reading.files.open(folder / kLoraConfigName));
  return reading_json(folder.string(), [&] {
    const std::vector<std::string> unknown = check_lora_settings(config);
    TensorSet set = open_checkpoint_file(reading.files.open(weights_file(path, reading.files)), {reading});
    LoraAdapter adapter{
        .fan_in_fan_out = is_set(config, "fan_in_fan_out"),
        .whole = {.name = folder.string(), .tensors = {}, .metadata = set.metadata, .warnings = set.warnings}};
    for (const std::string& key : unknown)
      adapter.whole.doubts.push_back(
          {Check::adapter_setting,
           fmt::format("{}: {} is set, and this pt2kit does not know what it does", kLoraConfigName, key),
           "Merge the adapter with PEFT, or upgrade pt2kit."});
    if (reading.files.is_folder(path)) doubt_weights_beside(path, reading.files, adapter.whole);
    std::map<std::string, LoraPair> pairs;
    for (NamedTensor& item : set.tensors) item.name = base_model_name(item.name);
    // With its embedding layers, PEFT saves a replaced module a second time, and the module that it replaced.
    std::set<std::string> seen;
    std::erase_if(set.tensors, [&](const NamedTensor& item) {
      return item.name.find(".original_module.") != std::string::npos || !seen.insert(item.name).second;
    });
    std::erase_if(set.tensors, [&](const NamedTensor& item) { return take_factor(item, pairs); });
    for (NamedTensor& item : set.tensors) {
      const auto pair =
          leaf_name(item.name) == "weight" ? pairs.find(std::string(parent_module(item.name))) : pairs.end();
      if (pair != pairs.end() && item.unreadable.empty() && is_floating(item.tensor.dtype)) {
        pair->second.base = item.tensor;
      } else {
        adapter.whole.tensors.push_back(std::move(item));
      }
    }
    adapter.pairs = finished_pairs(std::move(pairs), config);
    return adapter;
  });
}

}  // namespace pt2kit
