#include "lib/describe/checks.h"

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/support/text.h"

namespace pt2kit {

void find_non_finite(const Target& target, const std::vector<size_t>& models, bool strict, Job& job,
                     VerifyReport& report) {
  struct Task {
    size_t tensor;
    Range range;
    CastTally met = {};
  };
  std::vector<std::pair<WeightId, Tensor>> tensors;
  std::vector<Task> tasks;
  for (const WeightId id : target.tensor_ids(models)) {
    const Weight& weight = target.at(id);
    if (weight.homes.empty() || !is_floating(component_of(weight.homes[0].dtype))) continue;
    const Tensor values = target.values_of(weight.homes[0]).permuted(weight.homes[0].layout.storage_order());
    for (const Range range : cut({0, values.count()}, 16 * kChunkElements)) tasks.push_back({tensors.size(), range});
    job.expect(values.byte_count());
    tensors.emplace_back(id, values);
  }
  job.for_each(tasks.size(), [&](size_t index) {
    const Tensor& values = tensors[tasks[index].tensor].second;
    const Buffer block(128 << 10);
    for (const Range range : cut(tasks[index].range, static_cast<int64_t>(block.size() / size_of(values.dtype)))) {
      read_as(values, range, values.dtype, block.data(), tasks[index].met);
    }
    job.advance(bytes_of(tasks[index].range.count, values.dtype));
  });
  std::map<WeightId, CastTally> totals;
  for (const Task& task : tasks) totals[tensors[task.tensor].first].merge(task.met);
  for (const auto& [id, met] : totals) {
    const std::string remedy = "replace it with 'pt2 apply-delta'";
    if (met.nan > 0) add_fault(report, target.label_of(id), "it holds " + counted(met.nan, "NaN"), remedy);
    if (met.infinite > 0 && target.at(id).kind == WeightKind::parameter)
      add_finding(report, strict, target.label_of(id), "it holds " + counted(met.infinite, "infinite value"), remedy);
  }
}

void report_damage(const std::vector<std::string>& damaged, const Target* target, VerifyReport& report) {
  std::map<std::string, std::vector<std::string>> tensors_in;
  for (const WeightId id : target != nullptr && !damaged.empty() ? target->tensor_ids(target->select_models(""))
                                                                 : std::vector<WeightId>()) {
    for (const Home& home : target->at(id).homes)
      tensors_in[target->storages[home.storage].bytes->name()].push_back(target->label_of(id));
  }
  for (const std::string& name : damaged) {
    const std::vector<std::string>& tensors = tensors_in[name];
    add_fault(report, tensors.empty() ? name : join(tensors, ", "),
              tensors.empty() ? "damaged: its bytes do not match their CRC"
                              : fmt::format("damaged: the bytes of {} do not match their CRC", name),
              kFetchAgain);
  }
}

void check_container(const Container& container, VerifyReport& report) {
  for (const std::string& name : container.dropped)
    add_fault(report, name, "a stray file, which PyTorch refuses", "any pt2 command with -o drops it");
  uint64_t unchecked = 0;
  for (const Entry& entry : container.entries) {
    report.bytes_checked += entry.bytes->size();
    unchecked += entry.crc ? 0 : 1;
  }
  if (unchecked > 0)
    add_finding(report, false, container.name,
                fmt::format("{} with no CRC, so damage would not show", counted(unchecked, "file")),
                "verify the zip that it came from");
}

}  // namespace pt2kit
