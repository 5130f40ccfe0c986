#include "pt2kit/verify.h"

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/support/text.h"
#include "lib/describe/checks.h"
#include "lib/open/archive_access.h"
#include "lib/plan/change_set.h"

namespace pt2kit {
namespace {

constexpr std::string_view kFetchAgain = "fetch or export the archive again";

/// Reads each floating weight once. The audit takes the CRCs of the same reads.
void find_nans(const Archive& archive, const std::vector<size_t>& models, Job& job, VerifyReport& report) {
  struct Task {
    size_t tensor;
    Range range;
    uint64_t nan = 0;
  };
  std::vector<std::pair<Target, Tensor>> tensors;
  std::vector<Task> tasks;
  for (const Target target : targets_of(archive, models)) {
    const Weight& weight = weight_at(archive, target);
    if (weight.homes.empty() || !is_floating(component_of(weight.homes[0].dtype))) continue;
    const Tensor values = archive.values_of(weight.homes[0]).permuted(weight.homes[0].layout.storage_order());
    for (const Range range : cut({0, values.count()}, 16 * kChunkElements)) tasks.push_back({tensors.size(), range});
    job.expect(values.byte_count());
    tensors.emplace_back(target, values);
  }
  job.for_each(tasks.size(), [&](size_t index) {
    const Tensor& values = tensors[tasks[index].tensor].second;
    const Buffer block(128 << 10);
    for (const Range range : cut(tasks[index].range, static_cast<int64_t>(block.size() / size_of(values.dtype)))) {
      values.read(range, block.data());
      tasks[index].nan += count_nan(values.dtype, block.data(), static_cast<size_t>(range.count));
    }
    job.advance(bytes_of(tasks[index].range.count, values.dtype));
  });
  std::map<size_t, uint64_t> totals;
  for (const Task& task : tasks) totals[task.tensor] += task.nan;
  for (const auto& [tensor, count] : totals) {
    if (count > 0)
      report.findings.push_back({true, label_of(archive, tensors[tensor].first), "it holds " + counted(count, "NaN"),
                                 "replace it with 'pt2 apply-delta'"});
  }
}

void report_damage(const std::vector<std::string>& damaged, const Archive* archive, VerifyReport& report) {
  std::map<std::string, std::vector<std::string>> tensors_in;
  for (const Target target : archive != nullptr && !damaged.empty() ? targets_of(*archive, archive->select_models(""))
                                                                    : std::vector<Target>()) {
    for (const Home& home : weight_at(*archive, target).homes)
      tensors_in[archive->storages[home.storage].bytes->name()].push_back(label_of(*archive, target));
  }
  for (const std::string& name : damaged) {
    const std::vector<std::string>& tensors = tensors_in[name];
    report.findings.push_back({true, tensors.empty() ? name : join(tensors, ", "),
                               tensors.empty() ? "damaged: its bytes do not match their CRC"
                                               : fmt::format("damaged: the bytes of {} do not match their CRC", name),
                               std::string(kFetchAgain)});
  }
}

void check_container(const Container& container, VerifyReport& report) {
  for (const std::string& name : container.dropped)
    report.findings.push_back({true, name, "a stray file, which PyTorch refuses", "any pt2 command with -o drops it"});
  uint64_t unchecked = 0;
  for (const Entry& entry : container.entries) {
    report.bytes_checked += entry.bytes->size();
    unchecked += entry.crc ? 0 : 1;
  }
  if (unchecked > 0)
    report.findings.push_back({false, container.name,
                               fmt::format("{} with no CRC, so damage would not show", counted(unchecked, "file")),
                               "verify the zip that it came from"});
}

}  // namespace

VerifyReport verify(const Path& path, const VerifyOptions& options, const Execution& execution) {
  if (!options.device.empty()) parse_target_device(options.device);
  Job job(execution);
  CrcAudit audit;
  VerifyReport report;
  Container container = open_to_read(path, &audit, job);
  check_container(container, report);
  // Once the zip is open, whatever is wrong inside it is an answer and not a failure to give one.
  const auto as_finding = [&](const auto& check) {
    try {
      check();
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::cancelled || error.kind() == ErrorKind::out_of_memory) throw;
      report.findings.push_back({true, path.string(), error.what(), std::string(kFetchAgain)});
    }
  };
  std::vector<std::string> faults;
  std::unique_ptr<Archive> archive;
  as_finding([&] { archive = std::make_unique<Archive>(read_archive(std::move(container), {&audit, &faults})); });
  for (const std::string& fault : faults)
    report.findings.push_back(
        {true, fault.substr(0, fault.find(": ")), fault.substr(fault.find(": ") + 2), std::string(kFetchAgain)});
  if (archive) {
    const std::vector<size_t> models = archive->select_models(options.model);
    for (const size_t index : models)
      as_finding([&] { check_model(*archive, archive->models[index], options, report); });
    list_code(*archive, models, options.strict, report);
    as_finding([&] { find_nans(*archive, models, job, report); });
  }
  as_finding([&] { report_damage(audit.find_damage(job), archive.get(), report); });
  return report;
}

}  // namespace pt2kit
