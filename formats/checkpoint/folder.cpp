#include <algorithm>
#include "formats/checkpoint/checkpoint.h"
#include "formats/checkpoint/model_config.h"
#include "formats/io/json.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// Names such as "model-00002-of-00005.safetensors" say how many shards there should be.
void check_none_missing(const std::vector<Path>& files) {
  for (const Path& file : files) {
    const std::string stem = file.stem().string();
    const size_t of = stem.rfind("-of-");
    const auto total = of == std::string::npos ? std::nullopt : parse_integer(stem.substr(of + 4));
    if (total && *total > std::ssize(files) && !stem.starts_with("shard-")) {
      fail_damaged("{} is one of {} shards, but its folder holds {}; a shard is missing", file.string(), *total,
                   files.size());
    }
  }
}

/// The file that a transformers config names as its weights, or "".
std::string weights_named_in(const Path& folder, InputFiles& inputs) {
  const Json config = read_model_config(folder, true, inputs);
  const Json& name = member_or_null(config, "transformers_weights");
  if (!name.is_string()) return {};
  if (!stays_inside(to_text(name)))
    fail_invalid("{}: {} lies outside the folder", (folder / kConfigName).string(), printable(to_text(name)));
  return to_text(name);
}

}  // namespace

bool is_trainer_state(const std::string& name) {
  return matches_any({".*", "training_args.bin", "optimizer*", "scheduler*", "scaler*", "rng_state*", "random_states*",
                      "sampler*", "dl_state_dict*", "optim_world_size_*", "extra_state_world_size_*"},
                     name);
}

bool is_copy_of_weights(const std::string& name) {
  constexpr std::string_view kGlobs =
      "original onnx openvino coreml model.safetensors* model.*.safetensors* model-*-of-*.safetensors pytorch_model* "
      "diffusion_pytorch_model* open_clip_*model.* consolidated* model.bin model.pt *.pth model.ckpt* tf_model* *.h5 "
      "flax_model* *.msgpack *.ot *.onnx *.onnx_data *.onnx.data openvino_model.* *.tflite *.gguf ggml*.bin *.mlmodel "
      "*.mlpackage *.nemo";
  const std::vector<std::string_view> globs = split(kGlobs, ' ');
  return !is_trainer_state(name) && matches_any({globs.begin(), globs.end()}, name);
}

std::vector<Path> checkpoint_files(const Path& folder, const InputFiles& inputs) {
  std::vector<Path> all = inputs.list(folder);
  std::erase_if(all, [](const Path& path) { return is_trainer_state(path.filename().string()); });
  // A repository often has the same weights in several formats and variants. The order is that of transformers, then
  // that of diffusers, whose pipelines may have a whole checkpoint of another program beside them, and then verl's.
  constexpr std::string_view kGlobs =
      "model.safetensors model.safetensors.index.json pytorch_model.bin pytorch_model.bin.index.json "
      "diffusion_pytorch_model.safetensors.index.json diffusion_pytorch_model.safetensors diffusion_pytorch_model.bin "
      "model_index.json model_world_size_*_rank_*.pt "
      "*.safetensors.index.json *.safetensors *.index.json *.bin *.pt *.pth *.ckpt modules.json";
  for (const std::string_view word : split(kGlobs, ' ')) {
    const std::string glob(word);
    std::vector<Path> files;
    std::ranges::copy_if(all, std::back_inserter(files),
                         [&](const Path& path) { return matches_any({glob}, path.filename().string()); });
    if (files.empty()) continue;
    if (files.size() > 1 && glob.ends_with(".json"))
      fail_usage("{} holds several indexes; pass one, such as {}", folder.string(), files[0].string());
    if (!glob.ends_with(".json")) check_none_missing(files);
    return files;
  }
  const Path distributed = folder / kDistributedIndexName;
  return inputs.is_present(distributed) && !inputs.is_folder(distributed) ? std::vector{distributed}
                                                                          : std::vector<Path>();
}

std::vector<Path> choose_checkpoint_files(const Path& folder, InputFiles& inputs, std::vector<std::string>& warnings) {
  if (const std::string name = weights_named_in(folder, inputs); !name.empty()) return {folder / name};
  const std::vector<Path> files = checkpoint_files(folder, inputs);
  if (files.size() != 1) return files;
  if (const Path index = files[0].string() + ".index.json"; inputs.is_present(index))
    warnings.push_back(
        fmt::format("{} is read, as transformers would, and not the shards of {}", files[0].string(), index.string()));
  return files;
}

}  // namespace pt2kit
