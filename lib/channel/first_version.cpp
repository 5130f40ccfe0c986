#include "lib/channel/first_version.h"

#include "formats/checkpoint/lora.h"
#include "formats/checkpoint/model_config.h"
#include "formats/io/crc.h"
#include "formats/support/text.h"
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

}  // namespace

FirstVersion::FirstVersion(Operation& operation, const Path& source, const std::string& version,
                           const PublishOptions& options)
    : operation_(operation),
      options_(options),
      target_(open_target(operation, locate(operation, source), {}, options.names.key)) {
  auto* checkpoint = std::get_if<Checkpoint>(&target_.content);
  if (checkpoint == nullptr && (changes_tensors(options) || !options.model.empty()))
    fail_usage(
        "a channel begins with all of an archive as it is, so --dtype, --model and the rules for names do not apply to "
        "{}",
        target_.weights().name);
  if (checkpoint != nullptr && !checkpoint->components.empty() && !options.model.empty())
    fail_usage("a channel begins with all the models of {}; to publish one alone, name its own folder",
               checkpoint->name);
  if (checkpoint != nullptr && !checkpoint->lead.empty() && is_lora(checkpoint->lead, operation.inputs()))
    fail_usage("{} is a LoRA adapter; begin the channel with its base model, and publish the adapter with --delta",
               checkpoint->name);
  if (!options.recipe.empty()) check_recipe(options, QuantizedIndex(target_.weights()));
  if (checkpoint != nullptr && (checkpoint->shards.empty() || changes_tensors(options))) {
    add_converted(source);
    checkpoint->shards.clear();  // The shards are now weights in another form.
  } else {
    check_values();
    files_ = weight_files_of(operation, target_, version);
  }
  if (checkpoint != nullptr) add_other_files(*checkpoint);
  check_includes();
}

void FirstVersion::add_other_files(const Checkpoint& checkpoint) {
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
  for (const Path& name : chosen.files) {
    const Bytes content = extracted_file(name, operation_.inputs().open(folder / name), {.dtype = options_.dtype});
    files_.push_back(copied_file(name.string(), content, operation_.job()));
  }
}

void FirstVersion::check_includes() {
  for (const std::string& glob : options_.include) {
    const auto matches = [&](const SnapshotFile& file) { return matches_any({glob + "*"}, file.name); };
    if (std::ranges::none_of(files_, matches)) operation_.warn(fmt::format("--include {} matches no file", glob));
  }
}

// The values are checked before the snapshot is written, since its hashes would vouch for any values.
void FirstVersion::check_values() {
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
  faults.refuse_if_any(fmt::format("cannot begin a channel with {}", target.name));
}

void FirstVersion::add_converted(const Path& source) {
  Source opened = open_weights(operation_, locate(operation_, source), {}, options_.names.key);
  opened.set.warnings.clear();  // Opening the source as a target has given these warnings already.
  opened.set = mapped(std::move(opened.set), options_.names.map, operation_.inputs());
  // No loader knows the parts that these wrappers add to a name.
  NameRules names = options_.names;
  const std::string wrappers = "(^|\\.)((_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\\.)+";
  const Pattern wrapped(wrappers, fail_invalid);
  if (std::ranges::any_of(opened.set.tensors, [&](const NamedTensor& item) { return wrapped.occurs_in(item.name); }))
    names.rename_regex.emplace_back(wrappers, "$1");
  models_ = plan_models(opened, {.names = names, .dtype = options_.dtype});
  for (const auto& [name, extraction, may_be_sharded] : models_) {
    files_.push_back({name.string(), [&extraction = extraction, &job = operation_.job()](const OutputFile& file) {
                        write_safetensors(file, extraction.tensors, extraction.metadata, job);
                      }});
  }
}

void FirstVersion::conclude(ChangeReport& report) {
  report = models_.empty() ? std::move(report_) : judge_models(models_, options_);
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
