#include "pt2kit/externalize.h"

#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "lib/open/archive_access.h"
#include "lib/open/output_guards.h"
#include "lib/plan/change_set.h"
#include "lib/sink/safetensors_output.h"
#include "lib/sink/weight_files.h"

namespace pt2kit {
namespace {

/// Every weight over a storage that some chosen weight views.
std::vector<Target> choose_weights(const Archive& archive, const std::vector<size_t>& models,
                                   const ExternalizeOptions& options, ChangeReport& report) {
  constexpr uint64_t kDefaultMinBytes = uint64_t{16} << 20;
  const uint64_t min_bytes = options.min_bytes.value_or(options.match.empty() ? kDefaultMinBytes : UINT64_MAX);
  const auto can_move = [&](const Weight& weight) {
    return !weight.homes.empty() && weight.byte_count() > 0 && (!weight.placeholder || !options.to.empty());
  };
  std::set<size_t> storages;
  std::vector<std::string> unmatched = options.match;
  uint64_t largest = 0;
  for (const Target target : targets_of(archive, models)) {
    const Weight& weight = weight_at(archive, target);
    if (archive.models[target.model].compiled)
      refuse("{}: compiled code cannot give up its weights; choose another model with --model", archive.name());
    if (can_move(weight)) largest = std::max(largest, weight.byte_count());
    const std::string& model = archive.models[target.model].name;
    std::erase_if(unmatched, [&](const std::string& glob) { return matches_weight({glob}, model, weight.name); });
    if (weight.byte_count() < min_bytes && !matches_weight(options.match, model, weight.name)) continue;
    if (can_move(weight)) storages.insert(weight.homes[0].storage);
    if (!weight.meta.opaque.empty())
      report.warnings.push_back(fmt::format("{} stays: it is {}", label_of(archive, target), weight.meta.opaque));
  }
  if (largest == 0) refuse("{}: no tensor to move: all are placeholders or xl weights already", archive.name());
  if (storages.empty()) {
    refuse(
        "{}: no tensor to move: none that has values in the archive matches --match or reaches --min-size; the largest "
        "has {} bytes",
        archive.name(), largest);
  }
  for (const std::string& glob : unmatched)
    report.warnings.push_back(fmt::format("--match {} matches no tensor", glob));
  std::vector<Target> chosen;
  std::map<size_t, const Weight*> first_user;
  for (const Target target : targets_of(archive, models)) {
    const Weight& weight = weight_at(archive, target);
    if (can_move(weight) && storages.contains(weight.homes[0].storage)) {
      chosen.push_back(target);
      const Weight& first = *first_user.emplace(weight.homes[0].storage, &weight).first->second;
      if (!options.to.empty() && !first.homes[0].layout.same_view(weight.homes[0].layout)) {
        report.warnings.push_back(
            fmt::format("{} and {} will no longer share storage, since safetensors holds no views; xl weights do",
                        first.name, weight.name));
      }
    } else {
      report.unchanged.push_back(label_of(archive, target));
    }
  }
  return chosen;
}

}  // namespace

ChangeReport externalize(const Path& archive_path, const Path& output, const ExternalizeOptions& options,
                         const Execution& execution) {
  if (is_same_file(options.to, output) || is_same_file(options.to, archive_path)) {
    fail_usage("--to {} is the archive or the output; give the weights a file of their own", options.to.string());
  }
  Job job(execution);
  CrcAudit audit;
  ChangeReport report;
  Archive archive = open_to_rewrite(archive_path, output, audit, job, report);
  if (!options.to.empty()) spare_placeholder_values(options.to, archive);
  std::vector<OutputTensor> moved;
  std::set<size_t> restructured;
  for (const Target target : choose_weights(archive, archive.select_models(options.model), options, report)) {
    Weight& weight = weight_at(archive, target);
    const std::string dtype = weight.meta.dtype_name();
    report.changes.push_back({archive.models[target.model].name, weight.name, archive.name(), weight.name, "whole",
                              dtype, dtype, static_cast<uint64_t>(weight.meta.layout.count())});
    if (!options.to.empty()) {
      moved.push_back({label_of(archive, target), archive.values_of(weight.homes[0]), weight.homes[0].dtype});
      weight.homes.clear();
    }
    weight.placeholder = true;
    weight.meta.device = {"meta"};
    restructured.insert(target.model);
  }
  ArchiveDraft draft(archive, {}, report);
  lay_out_weight_files(archive, restructured, draft, report);

  OutputFile file(output);
  std::optional<OutputFile> weights_file;
  if (!options.to.empty()) {
    auto ties = drop_tied(moved);
    report.bytes_written = write_safetensors(weights_file.emplace(options.to), moved, std::move(ties), job);
  }
  report.bytes_written += draft.write(&file, job);
  audit.finish(job);
  file.sync();
  job.check_cancelled();
  // The weights come first: the output may replace the only archive that has them.
  if (weights_file) weights_file->publish();
  file.publish();
  return report;
}

}  // namespace pt2kit
