#include "lib/delta/file_plan.h"

#include <algorithm>

#include "formats/checkpoint/components.h"
#include "formats/checkpoint/model_config.h"
#include "formats/support/text.h"
#include "lib/open/file_comparison.h"
#include "lib/open/model_files.h"

namespace pt2kit {
namespace {

/// The recipe of a quantizer describes the target's codes, whatever the source has.
bool describes_storage(const std::string& name) { return Path(name).filename() == kRecipeName; }

class FilePlanner {
 public:
  FilePlanner(Operation& operation, DeltaFile& delta, Plan& plan, Faults& faults)
      : operation_(operation),
        delta_(delta),
        plan_(plan),
        faults_(faults),
        folder_(plan.list_folder ? plan.list_folder() : std::nullopt) {}

  void run(const NameMatcher& names) {
    const NameRules& rules = names.rules();
    const bool takes_files = folder_ && rules.only.empty() && !faults_.allows(Check::config);
    std::vector<FileChange> files = delta_.packed ? delta_.files : files_of_folder();
    for (const FileChange& file : files) names.record_file(file.name);
    std::erase_if(files, [&](const FileChange& file) {
      return matches_any(rules.exclude, file.name) || describes_storage(file.name) || is_of_bystander(file.name);
    });
    bool takes_configs = takes_files;
    for (const FileChange& file : files) {
      check_may_be_carried(file, files);
      if (has_already(file)) continue;
      const bool keeps_config = Path(file.name).filename() == kConfigName && file.after && present(file.name) &&
                                is_of_other_class(*present(file.name), *file.after);
      takes_configs &= !keeps_config;
      // A target that lacks a file of the delta's base is another kind of folder, such as one component alone.
      if (takes_files && !keeps_config && (!file.before || !file.after || present(file.name))) {
        take(file);
      } else {
        judge_loss(file);
      }
    }
    if (!delta_.packed) remove_overriding_files(files, rules);
    delta_.has_files_planned = takes_configs || std::ranges::count(rules.exclude, kConfigName) > 0;
    if (!taken_.empty()) plan_.report.notes.push_back("takes the files " + printable(first_few(taken_)));
    if (!lost_.empty())
      plan_.report.warnings.push_back(
          fmt::format("only the weights of {} are taken, and these files of it are new or differ: {}", delta_.set.name,
                      printable(first_few(lost_))));
  }

 private:
  /// A file of tensors may only be removed, and only with its component's place in the list, as an undo removes it.
  void check_may_be_carried(const FileChange& file, const std::vector<FileChange>& files) const {
    const bool holds_tensors = folder_ && folder_->weight_files.contains(file.name);
    const bool is_main =
        holds_tensors && std::ranges::none_of(plan_.source().models, [&](const Model& model) {
          return !model.is_main && (file.name == model.name || file.name.starts_with(model.name + "/"));
        });
    const bool is_dropped = !file.after && !is_main &&
                            (!Path(file.name).has_parent_path() || std::ranges::any_of(files, [](const auto& other) {
                              return is_component_list(other.name);
                            }));
    if (delta_.packed && (!may_be_carried(file.name) || (holds_tensors && !is_dropped)))
      refuse("{} carries {}, which a delta may not change as a file", delta_.set.name, printable(file.name));
  }

  void remove_overriding_files(const std::vector<FileChange>& files, const NameRules& rules) {
    std::map<std::string, Bytes> given;
    for (const FileChange& file : files) given.emplace(file.name, file.after);
    for (const auto& [config, content] : given) {
      if (Path(config).filename() != kTokenizerConfigName || std::ranges::count(taken_, config) == 0) continue;
      for (const std::string& name : files_overriding_tokenizer(given, config)) {
        if (!present(name) || matches_any(rules.exclude, name)) continue;
        plan_.files.try_emplace(name, FileChange{name, present(name), nullptr}).first->second.after = nullptr;
        plan_.report.notes.push_back(
            fmt::format("removes {}, which would override the new tokenizer", printable(name)));
      }
    }
  }

  std::vector<FileChange> files_of_folder() {
    if (!folder_ || !delta_.set.is_folder) return {};
    std::vector<std::string> heads = delta_.lora ? std::vector<std::string>() : heads_among(folder_->names);
    std::erase_if(heads, [&](const std::string& name) { return folder_->weight_files.contains(name); });
    std::vector<FileChange> files;
    // One component's own folder is a source for that component of the target.
    const Target& target = plan_.source();
    const bool is_for_component = delta_.set.components.empty() && delta_.set.chosen_model.empty() &&
                                  (target.is_component(plan_.models[0]) || !target.models[0].is_main);
    if (is_for_component && plan_.models.size() > 1 && delta_.lora) return {};
    if (is_for_component && plan_.models.size() > 1)
      fail_usage("{} holds several models; name the one that {} is for with --model", target.name, delta_.set.name);
    const std::string prefix = is_for_component ? target.models[plan_.models[0]].name + "/" : "";
    for (auto& [name, content] : files_of_model(operation_, delta_.set, heads))
      files.push_back({prefix + name, nullptr, std::move(content)});
    if (!is_for_component) check_none_revived();
    drop_components(delta_.set, [&](const Component& component) {
      const bool is_new = std::ranges::count(target.models, component.name, &Model::name) == 0;
      if (is_new) add_files_of(component, files);
      return is_new;
    });
    return files;
  }

  /// A target may keep the files of a component that it no longer lists. The source's list would make a loader read
  /// them.
  void check_none_revived() const {
    if (!delta_.set.chosen_model.empty()) return;
    const Path top = parent_folder(lead_of(operation_, {delta_.set.name}));
    for (const ListedPart& part : listed_parts(top, operation_.inputs())) {
      if (part.folder.empty() || delta_.set.clues.contains(part.folder) ||
          std::ranges::count(plan_.source().models, part.folder, &Model::name) > 0)
        continue;
      for (const char* name :
           {"/model.safetensors", "/model.safetensors.index.json", "/diffusion_pytorch_model.safetensors",
            "/diffusion_pytorch_model.safetensors.index.json"}) {
        if (present(part.folder + name))
          faults_.add(
              "{}: {} lists this component and has no weights for it, and those in {} are not part of its model",
              part.folder, delta_.set.name, plan_.source().name);
      }
    }
  }

  void add_files_of(const Component& component, std::vector<FileChange>& files) {
    const Path top = parent_folder(lead_of(operation_, {delta_.set.name}));
    if (component.is_pickled() && component.files[0].ends_with(".json"))
      refuse("{}: the component {} is pickled in shards; save it as safetensors", delta_.set.name,
             printable(component.name));
    for (const std::string& name : component.files)
      files.push_back({name, nullptr, operation_.inputs().open(top / name)});
    for (const char* pickle : {"/pytorch_model.bin", "/diffusion_pytorch_model.bin"}) {
      const std::string stale = component.name + pickle;
      if (component.is_folder() && !component.is_pickled() && present(stale))
        files.push_back({stale, nullptr, nullptr});
    }
  }

  /// Whether a file belongs to a model that `--model` leaves out.
  bool is_of_bystander(const std::string& name) const {
    const Target& target = plan_.source();
    if (!target.is_checkpoint || plan_.models.size() == target.models.size()) return false;
    const auto owns = [&](const Model& model) { return name.starts_with(model.name + "/"); };
    const Model& chosen = target.models[plan_.models[0]];
    return chosen.is_main ? std::ranges::any_of(target.models, owns) : !owns(chosen);
  }

  /// The file as the plan's earlier deltas leave it.
  Bytes present(const std::string& name) const {
    const auto planned = plan_.files.find(name);
    return planned != plan_.files.end() ? planned->second.after : folder_ ? folder_->open(name) : nullptr;
  }

  /// Whether the target has a file already, as far as that shows without reading the target's own.
  bool has_already(const FileChange& file) const {
    return file.after && folder_ && folder_->has_same && !plan_.files.contains(file.name) &&
           folder_->has_same(file.name, *file.after);
  }

  void take(const FileChange& file) {
    const Bytes before = present(file.name);
    const Bytes after = file_for_target(file.name, before, file.after);
    if (after == before) return;
    plan_.files.try_emplace(file.name, FileChange{file.name, before, nullptr}).first->second.after = after;
    taken_.push_back(file.name);
  }

  void judge_loss(const FileChange& file) {
    if (Path(file.name).filename() == kConfigName && judge_config(file)) return;
    if (!file.after) return;
    const Bytes own = folder_ && (is_settings_file(file.name) || !folder_->has_same) ? present(file.name) : nullptr;
    const std::optional<ConfigChanges> changes = own ? compare_files(file.name, *own, *file.after) : ConfigChanges();
    if (!changes) return;
    if (holds_weights(file.name)) {
      faults_.add({Check::config,
                   fmt::format("{}: the weights of this component differ, and would stay as they were", file.name),
                   "Serve that folder itself."});
    } else if (Path(file.name).filename() == kConfigName && !changes->of_model.empty()) {
      judge_lost_settings(file.name, delta_.set.name, *changes, faults_, plan_.report.warnings);
    } else {
      lost_.push_back(file.name);
    }
  }

  /// Judges the config of a model, and returns false if the file is none.
  bool judge_config(const FileChange& file) {
    const Target& target = plan_.source();
    const std::string folder = Path(file.name).parent_path().string();
    const auto model = std::ranges::find(target.models, folder.empty() ? kMainModel : folder, &Model::name);
    // The matcher compares the configs of a folder's models.
    if (!delta_.packed) return model != target.models.end();
    const bool has_own = model != target.models.end() && !model->clues.model_config.empty();
    const Json before = has_own ? model_config_of(model->clues) : file.before ? read_json(*file.before) : Json();
    judge_lost_settings(file.name, delta_.set.name,
                        config_changes(before, file.after ? read_json(*file.after) : Json()), faults_,
                        plan_.report.warnings);
    return true;
  }

  Operation& operation_;
  DeltaFile& delta_;
  Plan& plan_;
  Faults& faults_;
  std::optional<TargetFolder> folder_;
  std::vector<std::string> taken_;
  std::vector<std::string> lost_;
};

}  // namespace

TargetFolder target_folder_at(Operation& operation, const Checkpoint& checkpoint) {
  const Path top = parent_folder(checkpoint.lead);
  TargetFolder folder;
  for (const Path& path : operation.inputs().list(top)) folder.names.push_back(path.filename().string());
  folder.weight_files = checkpoint.weight_files();
  folder.open = [&inputs = operation.inputs(), top](const std::string& name) {
    return inputs.is_present(top / name) && !inputs.is_folder(top / name) ? inputs.peek(top / name) : nullptr;
  };
  return folder;
}

void plan_files(Operation& operation, DeltaFile& delta, const NameMatcher& names, Plan& plan, Faults& faults) {
  if (!delta.is_from_channel && (delta.packed ? !delta.files.empty() : delta.set.is_folder))
    FilePlanner(operation, delta, plan, faults).run(names);
}

}  // namespace pt2kit
