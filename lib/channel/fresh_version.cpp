#include "lib/channel/fresh_version.h"

#include "formats/checkpoint/components.h"
#include "formats/checkpoint/lora.h"
#include "formats/checkpoint/model_config.h"
#include "formats/io/crc.h"
#include "formats/support/text.h"
#include "lib/channel/parts/part_set.h"
#include "lib/channel/version_files.h"
#include "lib/delta/change_planner.h"
#include "lib/extract/dtype_choice.h"
#include "lib/match/tensor_map.h"
#include "lib/open/model_files.h"
#include "lib/sink/safetensors_output.h"

namespace pt2kit {
namespace {

bool changes_tensors(const PublishOptions& options) {
  const NameRules& rules = options.names;
  return !options.dtype.empty() || !rules.rename.empty() || !rules.rename_regex.empty() || !rules.map.empty() ||
         !rules.only.empty() || !rules.exclude.empty();
}

size_t width_of(const std::string& dtype) { return size_of(chosen_dtype(dtype).value_or(DType::uint8)); }

}  // namespace

std::string main_dtype_of(const Target& target) {
  std::map<DType, int64_t> counts;
  for (const WeightId id : target.tensor_ids(target.select_models({}))) {
    for (const StorageView& view : target.at(id).views) {
      if (is_floating(view.dtype)) counts[view.dtype] += view.layout.count();
    }
  }
  const auto most = std::ranges::max_element(counts, {}, [](const auto& item) { return item.second; });
  return most == counts.end() ? "" : std::string(name_of(most->first));
}

bool asks_for_other_dtype(const PublishOptions& options, const std::optional<LogEntry>& last) {
  const std::optional<DType> dtype = chosen_dtype(options.dtype);
  return dtype && name_of(*dtype) != last.value_or(LogEntry()).dtype;
}

FreshVersion::FreshVersion(Operation& operation, const Publication& publication, PublishOptions options,
                           const EarlierVersion& earlier, LogEntry& entry)
    : operation_(operation),
      publication_(publication),
      options_(std::move(options)),
      target_(open_target(operation, locate(operation, publication.source), {}, options_.names.key)),
      unchanged_(target_.weights(), target_.weights().select_models({})) {
  auto* checkpoint = std::get_if<Checkpoint>(&target_.content);
  // The ranks have renamed and cast their tensors already.
  if (publication.parts != nullptr)
    std::tie(options_.names, options_.dtype) = std::pair(NameRules(), publication.parts->first().cast);
  check_options(checkpoint);
  name_entry(entry, earlier.next_name);
  entry.adapters = target_.weights().provenance.adapters;
  entry.kind = checkpoint != nullptr ? "checkpoint" : "archive";
  entry.dtype = main_dtype_of(target_.weights());
  if (const std::optional<LogEntry>& before = earlier.entry) {
    if (!before->kind.empty() && before->kind != entry.kind)
      refuse(
          "the channel holds {} {}, and its replicas cannot become anything else; publish one, or begin a new channel",
          before->kind == "archive" ? "an" : "a", before->kind);
    // A trainer's wider floats are narrowed as they are for a delta.
    if (checkpoint != nullptr && options_.dtype.empty() && width_of(before->dtype) == 2 && width_of(entry.dtype) > 2)
      options_.dtype = before->dtype;
  }
  if (const std::optional<DType> dtype = chosen_dtype(options_.dtype)) entry.dtype = name_of(*dtype);

  if (checkpoint != nullptr && (checkpoint->shards.empty() || changes_tensors(options_))) {
    add_converted();
    checkpoint->shards.clear();  // The shards are now weights in another form.
  } else {
    check_values();
    files_ = weight_files_of(operation, target_, unchanged_, entry.version);
  }
  if (checkpoint != nullptr) add_other_files(*checkpoint, earlier);
  check_includes();
}

void FreshVersion::check_options(const Checkpoint* checkpoint) const {
  if (checkpoint == nullptr && (changes_tensors(options_) || !options_.model.empty() || !options_.files.empty()))
    fail_usage(
        "a snapshot has all of an archive as it is, so --dtype, --files, --model and the rules for names do not apply "
        "to {}",
        target_.weights().name);
  if (checkpoint != nullptr && !checkpoint->components.empty() && !options_.model.empty())
    fail_usage("a snapshot has all the models of {}; to publish one alone, name its own folder", checkpoint->name);
  if (checkpoint != nullptr && !checkpoint->lead.empty() && is_lora(checkpoint->lead, operation_.inputs()))
    fail_usage("{} is a LoRA adapter; begin the channel with its base model, and publish the adapter with --delta",
               checkpoint->name);
  const std::vector<Weight>& weights = target_.weights().models[0].weights;
  if (!weights.empty() && std::ranges::all_of(weights, is_lora_factor, &Weight::name))
    fail_usage(
        "{} holds only the factors of a LoRA; begin the channel with the base model, and publish the adapter's folder "
        "with --delta",
        target_.weights().name);
  if (!options_.recipe.empty()) check_recipe(options_, QuantizedIndex(target_.weights()));
}

void FreshVersion::name_entry(LogEntry& entry, const std::string& default_name) const {
  const Provenance& recorded = target_.weights().provenance;
  const bool is_intact = !recorded.is_modified && !recorded.is_changed_elsewhere;
  const std::string own = is_intact && recorded.has_name() ? recorded.version.value_or("") : "";
  check_name_text("a version", own, kVersionBytes);
  if (entry.version.empty() && entry.number == 1) entry.version = own;
  entry.bases = bases_for({entry.version, own});
  // Version 0 stands for the weights before any delta.
  if (entry.bases.empty() && entry.number == 1 && is_intact && !recorded.version) entry.bases = {"0"};
  if (entry.version.empty()) entry.version = default_name;
}

std::map<std::string, Bytes> FreshVersion::own_files(const Checkpoint& checkpoint) {
  const Path folder = parent_folder(checkpoint.lead);
  ModelFiles chosen = choose_model_files(operation_.inputs(), checkpoint, options_.include);
  const auto is_read = [&](const Path& name) { return operation_.inputs().find(folder / name).has_value(); };
  // Weights that were converted have been read, so they are neither left out nor published a second time.
  const auto is_weights = [&](const Path& name) {
    return !models_.empty() && holds_weights(name.string()) && is_read(name);
  };
  if (!models_.empty()) std::erase_if(chosen.left_out, is_read);
  std::erase_if(chosen.files, is_weights);
  left_out_ = std::move(chosen.left_out);
  std::map<std::string, Bytes> files;
  for (const Path& name : chosen.files) files[name.string()] = operation_.inputs().open(folder / name);
  return files;
}

void FreshVersion::add_other_files(const Checkpoint& checkpoint, const EarlierVersion& earlier) {
  std::map<std::string, Bytes> files = own_files(checkpoint);
  const Bytes own_config = files.contains(kConfigName) ? files.at(kConfigName) : nullptr;
  for (const Path& folder : {publication_.version.source_files, options_.files}) {
    if (folder.empty()) continue;
    for (auto& [name, content] : files_to_publish(operation_, locate(operation_, folder).path, options_.include)) {
      if (std::ranges::count(files_, name, &SnapshotFile::name) == 0) files[name] = std::move(content);
    }
  }
  has_own_config_ = files.contains(kConfigName) || files.contains(kPipelineIndexName);
  add_earlier_files(earlier, files);
  if (files.contains(kConfigName) && files.at(kConfigName) != own_config) check_config_fits(files.at(kConfigName));
  for (const auto& [name, content] : files)
    files_.push_back(copied_file(name, extracted_file(name, content, {.dtype = options_.dtype}), operation_.job()));
}

// A file that the source lacks stays, unless it belongs with weights or a tokenizer that the source replaces.
void FreshVersion::add_earlier_files(const EarlierVersion& earlier, std::map<std::string, Bytes>& files) {
  std::set<std::string> outdated{std::string(kTrainerSettingsName)};
  for (const auto& [name, content] : files) {
    if (Path(name).filename() != kTokenizerConfigName) continue;
    for (std::string& stale : files_overriding_tokenizer(files, name)) outdated.insert(std::move(stale));
  }
  std::vector<std::string> kept;
  for (const auto& [name, content] : earlier.files) {
    const auto replaces_it = [&name = name](const SnapshotFile& file) {
      return file.name == name || (holds_weights(name) && Path(name).has_parent_path() &&
                                   Path(file.name).parent_path() == Path(name).parent_path());
    };
    const bool is_of_old_codes = has_own_config_ && matches_any({"*quant*config.json", kRecipeName}, name);
    if (!outdated.contains(name) && !is_of_old_codes && std::ranges::none_of(files_, replaces_it) &&
        files.emplace(name, content).second)
      kept.push_back(name);
  }
  if (!kept.empty()) report_.notes.push_back("keeps the channel's " + printable(first_few(kept)));
}

void FreshVersion::check_config_fits(const Bytes& config) const {
  const Target& target = target_.weights();
  const auto holds_codes = [&](WeightId id) {
    const TensorMeta& meta = target.at(id).meta;
    return meta.layout.shape.size() > 1 && (!is_floating(meta.dtype) || size_of(meta.dtype) == 1);
  };
  if (!member_or_null(read_json(*config), "quantization_config").is_null() &&
      std::ranges::none_of(target.tensor_ids(target.select_models({})), holds_codes))
    refuse("{} describes a quantized model, and {} holds floats; publish a quantized model's own folder",
           config->name(), target.name);
}

void FreshVersion::check_includes() {
  for (const std::string& glob : options_.include) {
    const auto matches = [&](const SnapshotFile& file) { return matches_any({glob + "*"}, file.name); };
    if (std::ranges::none_of(files_, matches)) operation_.warn(fmt::format("--include {} matches no file", glob));
  }
}

// The values are checked before the snapshot is written, since its hashes would vouch for any values.
void FreshVersion::check_values() {
  const Target& target = target_.weights();
  Faults faults;
  for (const WeightId id : target.tensor_ids(target.select_models({}))) {
    if (!target.at(id).is_missing()) continue;
    faults.add("{}: it is a placeholder, which no delta can fill", target.label_of(id));
    faults.advise("'pt2 materialize --weights' fills it.");
  }
  std::vector<StoredValues> floats =
      faults.empty() ? stored_floats(target, target.select_models({})) : std::vector<StoredValues>();
  count_non_finite(floats, operation_.job());
  if (const std::vector<std::string> damaged = operation_.audit()->find_damage(operation_.job()); !damaged.empty())
    fail_crc(join(damaged, ", "));
  for (const StoredValues& tensor : floats) judge_values(tensor.met, options_, faults, report_);
  faults.refuse_if_any(fmt::format("cannot publish {}", target.name));
}

void FreshVersion::add_converted() {
  Source opened = open_weights(operation_, locate(operation_, publication_.source), {}, options_.names.key);
  opened.set.warnings.clear();  // Opening the source as a target has given these warnings already.
  opened.set = mapped(std::move(opened.set), options_.names.map, operation_.inputs());
  for (const Path& folder : {publication_.version.source_files, options_.files}) {
    if (folder.empty() || opened.set.is_folder) continue;
    SchemeClues clues = read_folder_clues(locate(operation_, folder).path, true, operation_.inputs());
    if (!clues.model_config.empty() || !opened.set.clues.contains("")) opened.set.clues[""] = std::move(clues);
  }
  // No loader knows the parts that these wrappers add to a name.
  NameRules names = options_.names;
  const std::string wrappers = "(^|\\.)((_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\\.)+";
  const Pattern wrapped(wrappers, fail_invalid);
  if (std::ranges::any_of(opened.set.tensors, [&](const NamedTensor& item) { return wrapped.occurs_in(item.name); }))
    names.rename_regex.emplace_back(wrappers, "$1");
  models_ = plan_models(opened, {.names = names, .dtype = options_.dtype});
  if (publication_.parts != nullptr)
    return files_.push_back(publication_.parts->fresh_file(models_[0].file.string(), operation_.job()));
  for (const auto& [name, extraction, may_be_sharded] : models_) {
    files_.push_back({name.string(), [&extraction = extraction, &job = operation_.job()](const OutputFile& file) {
                        write_safetensors(file, extraction.tensors, extraction.metadata, job);
                      }});
  }
}

void FreshVersion::conclude(ChangeReport& report) {
  report = std::move(report_);
  if (!models_.empty()) {
    const std::vector<std::string> notes = std::exchange(report, judge_models(models_, options_)).notes;
    report.notes.insert(report.notes.end(), notes.begin(), notes.end());
  }
  std::vector<std::string> names;
  for (const SnapshotFile& file : files_) names.push_back(file.name);
  if (names.size() > 1) report.notes.push_back("the snapshot holds " + printable(join(names, ", ")));
  const auto is_wrapped = [](const OutputTensor& tensor) { return tensor.name.starts_with("module."); };
  if (!models_.empty() && std::ranges::all_of(models_[0].extraction.tensors, is_wrapped))
    operation_.warn(
        "every name begins with module., which the channel keeps for good; --rename module.= would drop it");
  if (!left_out_.empty())
    report.notes.push_back(
        fmt::format("left out {}: a channel takes the files that a loader reads, and --include GLOB adds others",
                    printable(first_few(left_out_))));
}

}  // namespace pt2kit
