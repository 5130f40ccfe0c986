#include "lib/open/model_files.h"

#include <algorithm>
#include <set>

#include "formats/channel/snapshot.h"
#include "formats/checkpoint/components.h"
#include "formats/io/json.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"
#include "lib/open/other_files.h"

namespace pt2kit {
namespace {

bool is_card_or_licence(const Path& name) {
  return matches_any({"readme.md", "licen[cs]e*", "notice*", "use_policy*"}, lower_case(name.string()));
}

constexpr std::string_view kFilesOfLoaders =
    "config.json generation_config.json params.json preprocessor_config.json processor_config.json "
    "video_preprocessor_config.json audio_tokenizer_config.json feature_extractor_config.json scheduler_config.json "
    "open_clip_config.json model_index.json modules.json sentence_bert_config.json router_config.json "
    "config_sentence_transformers.json quantize_config.json quant_config.json quantization_config.json "
    "hf_quant_config.json recipe.yaml tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json "
    "vocab.json vocab.txt vocab-src.json vocab-tgt.json target_vocab.json entity_vocab.json merges.txt bpe.codes "
    "dict.txt tekken.json normalizer.json source.spm target.spm spiece.model chat_template.json chat_template.jinja";

/// Whether transformers, diffusers, sentence-transformers, timm, vLLM or SGLang reads a file beside the weights.
bool is_read_by_loaders(const Path& name) {
  const std::string file = name.filename().string();
  return is_word_of(kFilesOfLoaders, file) ||
         matches_any({"*tokenizer*.model", "tokenizer.model.v*", "sentencepiece*.model", "spm*.model", "*.tiktoken",
                      "tiktoken.model"},
                     file) ||
         matches_any({"*additional_chat_templates/*.jinja"}, lower_case(name.string()));
}

class FileChooser {
 public:
  FileChooser(const InputFiles& inputs, const Checkpoint& checkpoint, const std::vector<std::string>& include)
      : inputs_(inputs), checkpoint_(checkpoint), top_(parent_folder(checkpoint.lead)), include_(include) {
    for (const ListedPart& part : listed_parts(top_, inputs)) {
      // Asking for a folder by name also makes it known to a store that has no listings.
      if (!part.folder.empty() && inputs.is_folder(top_ / part.folder)) components_.insert(part.folder);
    }
    for (const char* config : {"config.json", "tokenizer_config.json", "preprocessor_config.json",
                               "processor_config.json", "video_preprocessor_config.json"})
      add_code_named_by(member_or_null(json_of(config), "auto_map"));
    for (const Json& module : json_of("modules.json")) add_code_named_by(member_or_null(module, "type"));
  }

  ModelFiles choose() const {
    ModelFiles chosen;
    chosen.files = list_other_files(inputs_, checkpoint_, [&](const Path& name) {
                     if (name == checkpoint_.lead.filename() && !is_component_list(name))
                       return checkpoint_.shards.empty();
                     const bool is_taken = inputs_.is_folder(top_ / name) ? enters(name) : takes(name);
                     if (!is_taken) chosen.left_out.push_back(name.string());
                     return !is_taken;
                   }).files;
    return chosen;
  }

 private:
  Json json_of(const Path& name) const {
    const bool is_file = inputs_.is_present(top_ / name) && !inputs_.is_folder(top_ / name);
    return is_file ? read_json(*inputs_.peek(top_ / name)) : Json();
  }

  /// A config names its model code as "MODULE.CLASS". Other scripts in the folder, such as train.py, are no model code.
  void add_code_named_by(const Json& names) {
    if (names.is_string()) return add_code(std::string(parent_module(to_text(names))));
    for (const Json& name : names.is_structured() ? names : Json::array()) add_code_named_by(name);
  }

  /// Adds a module, and the modules that it imports with "from .NAME import", as transformers finds them.
  void add_code(const std::string& module) {
    const std::string name = module + ".py";
    if (!stays_inside(name) || !inputs_.is_present(top_ / name) || !code_.insert(name).second) return;
    const std::string source = inputs_.peek(top_ / name)->read_all(limits::kJsonBytes);
    for (const std::string_view line : split(source, '\n')) {
      const std::vector<std::string_view> words = split(trimmed(line), ' ');
      if (words.size() >= 2 && is_word_of("from import", words[0]) && words[1].starts_with('.'))
        add_code(std::string(words[1].substr(1)));
    }
  }

  bool is_component(const Path& folder) const {
    const std::string name = folder.string();
    return components_.contains(name) || matches_any({"*tokenizer", "additional_chat_templates"}, name) ||
           std::ranges::any_of(components_, [&](const std::string& path) { return path.starts_with(name + "/"); });
  }

  bool is_linked(const Path& name) const {
    std::error_code ignored;
    return inputs_.is_local(top_) && std::filesystem::is_symlink(top_ / name, ignored);
  }

  bool enters(const Path& folder) const {
    const std::string prefix = folder.string() + "/";
    const bool is_plain = !is_linked(folder) && !folder.filename().native().starts_with('.');
    const auto reaches_inside = [&](const std::string& glob) {
      return glob.starts_with(prefix) || glob == folder || (is_plain && glob.find_first_of("*?[") != std::string::npos);
    };
    return components_.contains(folder.string()) || (is_plain && is_component(folder)) ||
           std::ranges::any_of(include_, reaches_inside);
  }

  bool is_included(const Path& name) const {
    return std::ranges::any_of(include_, [&](const std::string& glob) {
      // As in a shell, a wildcard does not stand for the dot of a hidden file.
      const bool is_hidden =
          name.filename().native().starts_with('.') && !Path(glob).filename().native().starts_with('.');
      // The Trainer's settings may hold a token, so no wildcard stands for them either.
      if (name.filename() == kTrainerSettingsName) return glob == name;
      return !is_hidden && matches_any({glob, glob + (glob.ends_with('/') ? "*" : "/*")}, name.string());
    });
  }

  bool takes(const Path& name) const {
    if (!is_snapshot_name(name.string())) return false;
    if (is_included(name) || code_.contains(name.string())) return true;
    if (!name.has_parent_path()) return is_read_by_loaders(name) || is_card_or_licence(name);
    return is_component(name.parent_path()) && (is_read_by_loaders(name) || is_weights_of_component(name));
  }

  /// Whether a file is one that a loader chooses among the formats and variants of a component's weights.
  bool is_weights_of_component(const Path& name) const {
    if (!components_.contains(name.parent_path().string())) return false;
    const std::vector<Path> chosen = checkpoint_files(top_ / name.parent_path(), inputs_);
    const bool is_pickled_shard = !chosen.empty() && chosen[0].native().ends_with(".bin.index.json") &&
                                  matches_any({"*-of-*.bin"}, name.filename().string());
    return is_pickled_shard || std::ranges::count(chosen, name.filename(), &Path::filename) > 0;
  }

  const InputFiles& inputs_;
  const Checkpoint& checkpoint_;
  Path top_;
  const std::vector<std::string>& include_;
  std::set<std::string> components_;  // The folders that modules.json or model_index.json lists.
  std::set<std::string> code_;
};

}  // namespace

ModelFiles choose_model_files(const InputFiles& inputs, const Checkpoint& checkpoint,
                              const std::vector<std::string>& include) {
  return checkpoint.is_folder ? FileChooser(inputs, checkpoint, include).choose() : ModelFiles();
}

std::vector<std::string> usual_model_files() {
  constexpr std::string_view kOthers =
      "model.safetensors model.safetensors.index.json pytorch_model.bin pytorch_model.bin.index.json "
      "diffusion_pytorch_model.safetensors diffusion_pytorch_model.safetensors.index.json .metadata "
      "adapter_config.json adapter_model.safetensors adapter_model.bin value_head.safetensors tokenizer.model "
      "tiktoken.model sentencepiece.model sentencepiece.bpe.model spm.model README.md LICENSE";
  std::vector<std::string> names;
  for (const std::string_view list : {kOthers, kFilesOfLoaders}) {
    for (const std::string_view name : split(list, ' ')) names.emplace_back(name);
  }
  return names;
}

bool holds_weights(const std::string& name) {
  return matches_any({"*.safetensors", "*.bin", "*.pt", "*.pth", "*.index.json"}, name);
}

bool may_be_carried(const std::string& name) {
  const Path path = name;
  const bool is_hidden = std::ranges::any_of(path, [](const Path& part) { return part.native().starts_with('.'); });
  const bool is_other_weights = holds_weights(name) && (path.has_parent_path() || !heads_among({name}).empty());
  return is_snapshot_name(name) && !is_hidden &&
         (is_read_by_loaders(path) || name.ends_with(".py") || is_other_weights);
}

std::map<std::string, Bytes> files_of_model(Operation& operation, const TensorSet& source,
                                            const std::vector<std::string>& heads) {
  if (!source.is_folder) return {};
  InputFiles& inputs = operation.inputs();
  Checkpoint folder;
  folder.lead = lead_of(operation, {source.name});
  const Path top = parent_folder(folder.lead);
  const std::vector<ListedPart> parts = listed_parts(top, inputs);
  const auto owner_of = [&](const Path& name) {
    const auto part = std::ranges::find(parts, name.parent_path().string(), &ListedPart::folder);
    return part == parts.end() || part->folder.empty() ? kMainModel : part->folder;
  };
  std::map<std::string, Bytes> files;
  for (const Path& name : FileChooser(inputs, folder, heads).choose().files) {
    const bool is_head = std::ranges::count(heads, name.string()) > 0 &&
                         std::ranges::count(source.components, name.string(), &Component::name) == 0;
    if ((is_head || !holds_weights(name.string())) && !is_card_or_licence(name) &&
        (source.chosen_model.empty() || owner_of(name) == source.chosen_model))
      files.emplace(name.string(), inputs.open(top / name));
  }
  return files;
}

std::vector<std::string> files_overriding_tokenizer(const std::map<std::string, Bytes>& files,
                                                    const std::string& tokenizer_config) {
  const auto beside = [&](const char* name) { return Path(tokenizer_config).replace_filename(name).string(); };
  std::vector<std::string> names{beside("special_tokens_map.json"), beside("added_tokens.json")};
  if (!member_or_null(read_json(*files.at(tokenizer_config)), "chat_template").is_null())
    names.push_back(beside("chat_template.jinja"));
  if (std::ranges::any_of(std::array{"vocab.json", "vocab.txt", "tokenizer.model", "spiece.model"},
                          [&](const char* name) { return files.contains(beside(name)); }))
    names.push_back(beside("tokenizer.json"));
  std::erase_if(names, [&](const std::string& name) { return files.contains(name); });
  return names;
}

std::vector<std::string> heads_among(std::vector<std::string> names) {
  std::erase_if(names, [](const std::string& name) {
    return !holds_weights(name) || name.ends_with(".json") || name.find('/') != std::string::npos ||
           is_trainer_state(name) || is_copy_of_weights(name) || name.starts_with("adapter_");
  });
  return names;
}

}  // namespace pt2kit
