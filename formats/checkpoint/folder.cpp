#include <algorithm>
#include "formats/checkpoint/checkpoint.h"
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

/// The file that a transformers config names as its weights, or "". Any other config.json is none of our business.
std::string weights_named_in(const ByteSource& config) {
  constexpr std::string_view kKey = "transformers_weights";
  const std::string text = config.read_all(limits::kJsonBytes);
  if (text.find(kKey) == std::string::npos) return {};
  const Json name = member_or_null(parse_json(text, config.name()), kKey);
  if (!name.is_string()) return {};
  if (!stays_inside(to_text(name)))
    fail_invalid("{}: {} lies outside the folder", config.name(), printable(to_text(name)));
  return to_text(name);
}

}  // namespace

std::vector<Path> checkpoint_files(const Path& folder, const InputFiles& inputs) {
  std::vector<Path> all = inputs.list(folder);
  // Trainers keep these beside the weights.
  std::erase_if(all, [](const Path& path) {
    return matches_any({".*", "training_args.bin", "optimizer*", "scheduler*", "scaler*", "rng_state*"},
                       path.filename().string());
  });
  // A repository often has the same weights in several formats. The first four are transformers' own order.
  for (const std::string glob :
       {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
        "*.safetensors.index.json", "*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.ckpt"}) {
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
  if (const Path config = folder / "config.json"; inputs.is_present(config)) {
    if (const std::string name = weights_named_in(*inputs.open(config)); !name.empty()) return {folder / name};
  }
  const std::vector<Path> files = checkpoint_files(folder, inputs);
  if (files.size() != 1) return files;
  if (const Path index = files[0].string() + ".index.json"; inputs.is_present(index))
    warnings.push_back(
        fmt::format("{} is read, as transformers would, and not the shards of {}", files[0].string(), index.string()));
  if (inputs.is_present(folder / "adapter_config.json") && !files[0].filename().string().starts_with("adapter_model"))
    warnings.push_back(
        fmt::format("{} is read without the adapter beside it, which transformers would apply", files[0].string()));
  return files;
}

std::string quantization_config_beside(const Path& file, InputFiles& inputs) {
  constexpr uint64_t kLargestConfig = uint64_t{64} << 20;
  const Path path = parent_folder(file) / "config.json";
  if (!inputs.is_present(path) || inputs.is_folder(path)) return {};
  const Bytes bytes = inputs.peek(path);
  const std::string text = bytes->size() > kLargestConfig ? "" : bytes->read_all(kLargestConfig);
  std::string letters = text;
  std::erase(letters, '\0');  // So that UTF-16 is refused, and not passed over.
  if (letters.find("\"quantization_config\"") == std::string::npos) return {};
  const Json config = parse_json(text, inputs.open(path)->name());
  for (const Json* owner : {&config, &member_or_null(config, "text_config")}) {
    if (const Json& found = member_or_null(*owner, "quantization_config"); found.is_object()) return dump_json(found);
  }
  return {};
}

}  // namespace pt2kit
