#include "lib/channel/first_version.h"

#include "formats/checkpoint/lora.h"
#include "formats/io/crc.h"
#include "formats/support/text.h"
#include "lib/channel/published_files.h"
#include "lib/describe/checks.h"
#include "lib/match/tensor_map.h"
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
    : operation_(operation), options_(options), target_(open_target(operation, source, {}, options.names.key)) {
  auto* checkpoint = std::get_if<Checkpoint>(&target_.content);
  if (checkpoint == nullptr && (changes_tensors(options) || !options.model.empty()))
    fail_usage(
        "a channel begins with all of an archive as it is, so --dtype, --model and the rules for names do not apply to "
        "{}",
        target_.weights().name);
  if (checkpoint != nullptr && !checkpoint->lead.empty() && is_lora(checkpoint->lead, operation.inputs()))
    fail_usage("{} is a LoRA adapter; begin the channel with its base model, and publish the adapter with --delta",
               checkpoint->name);
  if (checkpoint != nullptr && (checkpoint->shards.empty() || changes_tensors(options))) {
    add_converted(source);
    checkpoint->shards.clear();  // They are now weights in another form.
  } else {
    check_values();
    files_ = weight_files_of(operation, target_, version);
  }
  if (checkpoint != nullptr) add_other_files(*checkpoint);
  check_includes();
}

void FirstVersion::add_other_files(const Checkpoint& checkpoint) {
  const Path folder = parent_folder(checkpoint.lead);
  PublishedFiles chosen = choose_published_files(operation_.inputs(), checkpoint, options_.include);
  // Weights that were converted have been read, so they are neither left out nor published a second time.
  const auto is_weights = [&](const Path& name) {
    return extraction_ && name != "config.json" && name != "recipe.yaml" && operation_.inputs().find(folder / name);
  };
  std::erase_if(chosen.left_out, is_weights);
  std::erase_if(chosen.files, is_weights);
  left_out_ = std::move(chosen.left_out);
  for (const Path& name : chosen.files)
    files_.push_back(copied_file(name.string(), operation_.inputs().open(folder / name), operation_.job()));
}

void FirstVersion::check_includes() {
  for (const std::string& glob : options_.include) {
    const auto matches = [&](const SnapshotFile& file) { return matches_any({glob + "*"}, file.name); };
    if (std::ranges::none_of(files_, matches)) operation_.warn(fmt::format("--include {} matches no file", glob));
  }
}

// The snapshot's hashes would vouch for whatever it is given.
void FirstVersion::check_values() {
  const Target& target = target_.weights();
  VerifyReport found;
  Faults faults;
  for (const WeightId id : target.tensor_ids(target.select_models({}))) {
    if (!target.at(id).is_missing()) continue;
    faults.add("{}: it is a placeholder, which no delta can fill", target.label_of(id));
    faults.advise("'pt2 materialize --weights' fills it.");
  }
  if (faults.empty()) find_non_finite(target, target.select_models({}), options_.strict, operation_.job(), found);
  if (const std::vector<std::string> damaged = operation_.audit()->find_damage(operation_.job()); !damaged.empty())
    fail_crc(join(damaged, ", "));
  for (const Finding& finding : found.findings) {
    const bool is_nan = finding.problem.find("NaN") != std::string::npos;
    if (finding.is_fault && !(is_nan && options_.allow_nan)) {
      faults.add("{}: {}", finding.subject, finding.problem);
      if (is_nan) faults.advise("--allow-nan lets NaNs in.");
    } else {
      operation_.warn(finding.subject + ": " + finding.problem);
    }
  }
  faults.refuse_if_any(fmt::format("cannot begin a channel with {}", target.name));
}

void FirstVersion::add_converted(const Path& source) {
  Source opened = open_weights(operation_, source, {}, options_.names.key);
  opened.set = mapped(std::move(opened.set), options_.names.map, operation_.inputs());
  const Extraction& extraction =
      extraction_.emplace(plan_extraction(opened, {.names = options_.names, .dtype = options_.dtype}));
  files_.push_back({"model.safetensors", [&extraction, &job = operation_.job()](const OutputFile& file) {
                      write_safetensors(file, extraction.tensors, extraction.metadata, job);
                    }});
}

void FirstVersion::conclude(ChangeReport& report) {
  if (extraction_) {
    judge(*extraction_, options_.saturate);
    Faults faults;
    for (const OutputTensor& tensor : extraction_->tensors) {
      const CastTally& met = tensor.outcome->tally().cast;
      if (met.infinite > 0 && options_.strict)
        faults.add("{}: it holds {} (--strict)", tensor.name, counted(met.infinite, "infinite value"));
      if (met.nan == 0 || options_.allow_nan) continue;
      faults.add("{}: it holds {}", tensor.name, counted(met.nan, "NaN"));
      faults.advise("--allow-nan lets NaNs in.");
    }
    faults.refuse_if_any(fmt::format("cannot begin a channel with {}", extraction_->source));
    report = std::move(extraction_->report);
  }
  std::vector<std::string> names;
  for (const SnapshotFile& file : files_) names.push_back(file.name);
  if (names.size() > 1) report.notes.push_back("the snapshot holds " + printable(join(names, ", ")));
  if (!options_.dtype.empty() && std::ranges::count(names, "config.json") > 0)
    operation_.warn("config.json is published as it is, so tell from_pretrained the new dtype");
  for (const std::string_view prefix : {"module.", "_orig_mod."}) {
    const auto is_wrapped = [&](const OutputTensor& tensor) { return tensor.name.starts_with(prefix); };
    if (extraction_ && std::ranges::all_of(extraction_->tensors, is_wrapped))
      operation_.warn(fmt::format(
          "every name begins with {0}, which the channel keeps for good; --rename {0}= would drop it", prefix));
  }
  if (!left_out_.empty())
    report.notes.push_back(
        fmt::format("left out {}: a channel takes the files that a loader reads, and --include GLOB adds others",
                    printable(first_few(left_out_))));
}

}  // namespace pt2kit
