#include "lib/describe/checks.h"

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/support/text.h"

namespace pt2kit {

void find_nans(const Archive& archive, const std::vector<size_t>& models, Job& job, VerifyReport& report) {
  struct Task {
    size_t tensor;
    Range range;
    uint64_t nan = 0;
  };
  std::vector<std::pair<WeightId, Tensor>> tensors;
  std::vector<Task> tasks;
  for (const WeightId id : archive.tensor_ids(models)) {
    const Weight& weight = archive.at(id);
    if (weight.homes.empty() || !is_floating(component_of(weight.homes[0].dtype))) continue;
    const Tensor values = archive.values_of(weight.homes[0]).permuted(weight.homes[0].layout.storage_order());
    for (const Range range : cut({0, values.count()}, 16 * kChunkElements)) tasks.push_back({tensors.size(), range});
    job.expect(values.byte_count());
    tensors.emplace_back(id, values);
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
      report.findings.push_back({true, archive.label_of(tensors[tensor].first), "it holds " + counted(count, "NaN"),
                                 "replace it with 'pt2 apply-delta'"});
  }
}

void report_damage(const std::vector<std::string>& damaged, const Archive* archive, VerifyReport& report) {
  std::map<std::string, std::vector<std::string>> tensors_in;
  for (const WeightId id : archive != nullptr && !damaged.empty() ? archive->tensor_ids(archive->select_models(""))
                                                                  : std::vector<WeightId>()) {
    for (const Home& home : archive->at(id).homes)
      tensors_in[archive->storages[home.storage].bytes->name()].push_back(archive->label_of(id));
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

}  // namespace pt2kit
