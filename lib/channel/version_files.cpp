#include "lib/channel/version_files.h"

#include "formats/checkpoint/components.h"
#include "formats/checkpoint/model_config.h"
#include "formats/support/text.h"
#include "lib/channel/parts/shares.h"
#include "lib/match/ties.h"
#include "lib/open/file_comparison.h"

namespace pt2kit {
namespace {

void take_file(Plan& plan, const TargetFolder& own, const std::string& name, const Bytes& given) {
  if (own.has_same(name, *given)) {
    plan.files.erase(name);
    return;
  }
  const Bytes before = own.open(name);
  const Bytes after = file_for_target(name, before, given);
  if (after == before) return;
  if (!plan.files.contains(name)) plan.report.notes.push_back("takes the file " + printable(name));
  plan.files[name] = {name, before, after};
}

/// The names that a list of components gives its parts.
std::set<std::string> parts_in(const Bytes& list) {
  std::set<std::string> names;
  const Json document = list ? read_json(*list) : Json();
  for (const auto& [key, value] : document.items()) {
    if (value.is_array()) names.insert(key);
    if (value.is_object()) names.insert(member_or_null(value, "path").dump());
  }
  return names;
}

/// Whether a model's own config can take the place of the channel's. That of a base model or of one component cannot.
bool describes_main_model(const Plan& plan, const TargetFolder& own, const std::map<std::string, Bytes>& files) {
  const Bytes present = files.contains(kConfigName) ? own.open(kConfigName) : nullptr;
  return plan.source().models[plan.models[0]].is_main &&
         (!present || !is_of_other_class(*present, *files.at(kConfigName)));
}

/// Whether a new config has the loader look for an output layer that the weights do not store.
bool unties_absent_head(const Target& target, const FileChange& config) {
  const auto tie_in = [](const Bytes& file) {
    const Json settings = file ? read_json(*file) : Json();
    const Json& own = member_or_null(settings, "tie_word_embeddings");
    return own.is_null() ? member_or_null(member_or_null(settings, "text_config"), "tie_word_embeddings") : own;
  };
  if (tie_in(config.after) != false || tie_in(config.before) == false) return false;
  const Json classes = read_json(*config.after).value("architectures", Json());
  const bool has_head = matches_any({"*LM*", "*Generation*"}, classes.dump());
  const StoredTensors stored(target);
  const auto is_stored_head = [&](WeightId id) {
    return is_named_as_head(target.at(id).name) && leaf_name(target.at(id).name) == "weight" &&
           stored.first_of(id) == id;
  };
  return has_head && std::ranges::none_of(target.tensor_ids(target.select_models({})), is_stored_head);
}

// Every version between two snapshots has the same tensors, so that its deltas can be added up.
void check_tensors_stay(const Plan& plan) {
  Faults faults;
  for (const auto& [name, file] : plan.files) {
    if (matches_any({"*.safetensors", "*.safetensors.index.json"}, name) ||
        (is_component_list(name) && parts_in(file.before) != parts_in(file.after)))
      faults.add("{}: it changes which weights the model has", name);
    if (name == kConfigName && unties_absent_head(plan.source(), file))
      faults.add("{}: it unties the output layer, which the channel does not store", name);
  }
  faults.advise("--snapshot publishes a model that has other shapes or names.");
  faults.refuse_if_any(fmt::format("cannot add a delta to {}", plan.source().name));
}

}  // namespace

std::map<std::string, Bytes> files_to_publish(Operation& operation, const Path& folder,
                                              const std::vector<std::string>& include) {
  if (!operation.inputs().is_folder(folder)) fail_not_found("--files {}: there is no such folder", folder.string());
  Checkpoint without_weights;
  without_weights.is_folder = true;
  without_weights.lead = folder / ".none";
  std::map<std::string, Bytes> files;
  for (const Path& name : choose_model_files(operation.inputs(), without_weights, include).files) {
    const Bytes& content = files[name.string()] = operation.inputs().open(folder / name);
    if (is_settings_file(name.string())) read_json(*content);
  }
  return files;
}

void plan_published_files(Operation& operation, Plan& plan, const Path& source, const Path& source_files,
                          const PublishOptions& options) {
  if (!options.files.empty() && !plan.source().is_checkpoint)
    fail_usage("{} is an archive, which has no files beside it, so --files does not apply", plan.source().name);
  const bool has_folder = !source.empty() || !source_files.empty() || !options.files.empty();
  const std::optional<TargetFolder> own = has_folder ? plan.list_folder() : std::nullopt;
  for (const Path& folder : {source, source_files, options.files}) {
    if (folder.empty() || !own) continue;
    // A file that was included once goes on following its source.
    std::vector<std::string> include = options.include;
    std::ranges::copy_if(own->names, std::back_inserter(include),
                         [](const std::string& name) { return name != kTrainerSettingsName && !may_be_carried(name); });
    const std::map<std::string, Bytes> files = files_to_publish(operation, locate(operation, folder).path, include);
    if (folder == source_files && !describes_main_model(plan, *own, files)) continue;
    for (const auto& [name, content] : files) {
      const bool is_planned = folder == source && folder != options.files && may_be_carried(name);
      const bool is_weights =
          own->weight_files.contains(name) || (holds_weights(name) && !matches_any(options.include, name));
      if (!is_planned && !is_weights && Path(name).filename() != kRecipeName &&
          !matches_any(options.names.exclude, name))
        take_file(plan, *own, name, content);
    }
  }
  check_tensors_stay(plan);
}

}  // namespace pt2kit
