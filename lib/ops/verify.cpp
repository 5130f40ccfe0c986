#include "pt2kit/verify.h"

#include <algorithm>
#include <cctype>

#include "formats/checkpoint/components.h"
#include "formats/support/limits.h"
#include "formats/support/pattern.h"
#include "lib/describe/channel_check.h"
#include "lib/describe/checks.h"
#include "lib/describe/host.h"
#include "lib/open/file_comparison.h"
#include "lib/open/location.h"
#include "lib/open/model_files.h"
#include "lib/open/open_target.h"
#include "pt2kit/benchmark.h"

namespace pt2kit {
namespace {

/// Once the zip is open, whatever is wrong inside it is an answer and not a failure to give one.
template <typename Check>
void as_finding(const Path& path, VerifyReport& report, const Check& check) {
  try {
    check();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::cancelled || error.kind() == ErrorKind::out_of_memory) throw;
    if (error.kind() == ErrorKind::io && is_url(path.native())) throw;  // An outage says nothing of the model.
    add_fault(report, path.string(), error.what(), kFetchAgain);
  }
}

void check_replica(const Path& path, const Provenance& provenance, VerifyReport& report) {
  if (!provenance.channel_entry.empty() && provenance.is_changed_elsewhere)
    add_fault(report, path.string(), "it is a replica, and its weights are no longer those that were pulled",
              "remove it, and pull again");
}

void verify_archive(Operation& operation, Location& location, const VerifyOptions& options, VerifyReport& report) {
  const Path& path = location.path;
  Container container = open_container(operation, location, operation.audit());
  check_container(container, report);
  std::vector<std::string> faults;
  std::unique_ptr<Archive> archive;
  as_finding(path, report, [&] {
    archive = std::make_unique<Archive>(read_archive(std::move(container), {operation.audit(), &faults}));
    bring_to_version(location, *archive);
  });
  for (const std::string& fault : faults)
    add_fault(report, fault.substr(0, fault.find(": ")), fault.substr(fault.find(": ") + 2), kFetchAgain);
  if (archive) {
    const std::vector<size_t> models = archive->select_models(options.model);
    check_replica(path, archive->provenance, report);
    for (const size_t index : models)
      as_finding(path, report, [&] { check_model(*archive, archive->models[index], options, report); });
    if (options.host) {
      const Host host =
          this_host(runtime_to_preload(), options.device.empty() ? Device() : parse_target_device(options.device));
      for (const size_t index : models)
        as_finding(path, report, [&] { check_host(*archive, archive->models[index], host, report); });
    }
    list_code(*archive, models, options.strict, report);
    as_finding(path, report, [&] { check_patched_weights(*archive, operation.job()); });
    as_finding(path, report, [&] { find_non_finite(*archive, models, options.allow_nan, operation.job(), report); });
  }
  as_finding(path, report,
             [&] { report_damage(operation.audit()->find_damage(operation.job()), archive.get(), report); });
}

/// A loader fails on a listed component that is missing, and on a file that should be JSON and is not.
void check_model_files(Operation& operation, const Checkpoint& checkpoint, VerifyReport& report) {
  const Path top = parent_folder(checkpoint.lead);
  for (const ListedPart& part : listed_parts(top, operation.inputs())) {
    if (part.is_required && !operation.inputs().is_folder(top / part.folder))
      add_fault(report, part.folder, "the model lists this component, and its folder is missing", kFetchAgain);
  }
  for (const auto& [name, content] :
       files_of_model(operation, {.name = checkpoint.name, .tensors = {}, .is_folder = true})) {
    as_finding(top / name, report, [&name = name, &content = content] {
      // A tokenizer may be large, so it is only scanned.
      if (is_settings_file(name)) {
        read_json(*content);
      } else if (name.ends_with(".json") && !Json::accept(content->read_all(limits::kJsonBytes))) {
        fail_invalid("it is not valid JSON");
      }
    });
  }
}

void verify_checkpoint(Operation& operation, Location& location, const VerifyOptions& options, VerifyReport& report) {
  const Path& path = location.path;
  Checkpoint checkpoint;
  try {
    checkpoint = open_checkpoint_to_read(operation, location, options.key);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::damaged) throw;
    return add_fault(report, path.string(), error.what(), kFetchAgain);
  }
  as_finding(path, report, [&] { read_version(operation, checkpoint, Scrutiny::all_files); });
  check_replica(path, checkpoint.provenance, report);
  for (const Doubt& doubt : checkpoint.doubts) add_fault(report, path.string(), doubt.problem, doubt.remedy);
  for (const std::string& warning : operation.take_warnings()) {
    if (std::ranges::count(checkpoint.doubts, warning, &Doubt::problem) == 0)
      add_finding(report, false, path.string(), warning, "check that this is meant");
  }
  const std::vector<size_t> models = checkpoint.select_models(options.model);
  if (checkpoint.is_folder) as_finding(path, report, [&] { check_model_files(operation, checkpoint, report); });
  for (const WeightId id : checkpoint.tensor_ids(models)) {
    if (const Weight& weight = checkpoint.at(id); weight.views.empty())
      add_finding(report, weight.is_placeholder(), checkpoint.label_of(id),
                  fmt::format("it is {}", weight.is_placeholder() ? kNoValues : weight.meta.opaque),
                  "its values are not checked");
  }
  list_code(operation.inputs(), options.strict, report);
  as_finding(path, report, [&] { check_patched_weights(checkpoint, operation.job()); });
  as_finding(path, report, [&] { find_non_finite(checkpoint, models, options.allow_nan, operation.job(), report); });
  as_finding(path, report,
             [&] { report_damage(operation.audit()->find_damage(operation.job()), &checkpoint, report); });
}

/// pt2kit 0.1 published the Trainer's settings with the rest of a folder. The pickle is searched, and never run.
void check_trainer_settings(Operation& operation, const Path& version, VerifyReport& report) {
  const Path path = version / kTrainerSettingsName;
  if (!operation.inputs().is_folder(version) || !operation.inputs().is_present(path)) return;
  const std::string pickle = operation.inputs().peek(path)->read_all(limits::kJsonBytes);
  const Pattern token("hf_[A-Za-z0-9]{16,}", fail_invalid);
  std::string text = pickle;
  std::ranges::replace_if(text, [](unsigned char byte) { return std::isgraph(byte) == 0; }, ' ');
  const bool has_token = token.replace(text, "") != text;
  add_finding(report, has_token, std::string(kTrainerSettingsName),
              has_token ? "it holds a hub token, which every reader of the channel has"
                        : "it holds the Trainer's settings, which may include a secret",
              "revoke any secret in it, and publish the model to a new channel");
}

bool names_channel(Operation& operation, const Path& path) {
  try {
    return find_channel(operation, path).channel != nullptr;
  } catch (const Error& error) {
    return error.kind() == ErrorKind::damaged;  // The channel's marker is what is damaged.
  }
}

void verify_located(Operation& operation, const Path& given, const VerifyOptions& options, VerifyReport& report) {
  const ChannelName named =
      !find_loan(given) && names_channel(operation, given) ? find_channel(operation, given) : ChannelName();
  if (named.channel && !named.version && !check_channel(*named.channel, operation.job(), report)) return;
  // A version that is not whole is a fault here, so no earlier version may stand in for it.
  Location& location = named.channel ? locate(operation, named.channel, named.channel->version(named.version))
                                     : locate(operation, given);
  const uint64_t stored_bytes = report.bytes_checked;
  (looks_like_checkpoint(location, operation.inputs()) ? verify_checkpoint : verify_archive)(operation, location,
                                                                                             options, report);
  if (location.named.channel)
    as_finding(location.path, report, [&] { check_trainer_settings(operation, location.path, report); });
  if (stored_bytes > 0) report.bytes_checked = stored_bytes;  // The newest version was read from the stored objects.
}

}  // namespace

VerifyReport verify(const Path& path, const VerifyOptions& options, const Execution& execution) {
  return operate(execution, OnDamage::warn, [&](Operation& operation) {
    if (!options.device.empty()) parse_target_device(options.device);
    VerifyReport report;
    try {
      verify_located(operation, path, options, report);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged || !names_channel(operation, path)) throw;
      add_fault(report, shown_location(path), error.what(), kMendChannel);
    }
    operation.inputs().check_unchanged();
    return report;
  });
}

}  // namespace pt2kit
