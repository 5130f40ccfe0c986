#include "lib/describe/checks.h"

#include <algorithm>
#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/support/text.h"
#include "lib/logical/find_quantized.h"

namespace pt2kit {

namespace {

struct Checked {
  enum class Infinity : uint8_t { usual, suspect, fault };

  std::string label;
  Tensor values;
  Infinity infinity;
  std::string_view holds = "it holds";
};

/// Adds the scales of a model's quantized weights, and lists the stored tensors that those are.
void add_scales(const Target& target, size_t model, std::vector<Checked>& tensors, std::set<std::string>& covered) {
  const std::string prefix = target.models.size() > 1 ? target.models[model].name + ":" : "";
  for (const auto& weight : find_quantized(target, model)) {
    if (!weight->values) continue;
    // Those of a table lie inside its rows.
    const std::optional<Tensor> scales = weight->stored_codes().scales;
    tensors.push_back({prefix + weight->name, scales.value_or(*weight->values), Checked::Infinity::fault,
                       scales ? "its scales hold" : "its values hold"});
    if (const QuantizedPart* part = weight->part(QuantizedPart::Role::scales)) covered.insert(prefix + part->name);
  }
}

std::vector<Checked> tensors_to_check(const Target& target, const std::vector<size_t>& models) {
  std::vector<Checked> tensors;
  std::set<std::string> covered;
  for (const size_t model : models) add_scales(target, model, tensors, covered);
  for (const WeightId id : target.tensor_ids(models)) {
    const Weight& weight = target.at(id);
    if (weight.homes.empty() || !is_floating(component_of(weight.homes[0].dtype)) ||
        covered.contains(target.label_of(id)))
      continue;
    tensors.push_back({target.label_of(id),
                       target.values_of(weight.homes[0]).permuted(weight.homes[0].layout.storage_order()),
                       weight.kind == WeightKind::parameter ? Checked::Infinity::suspect : Checked::Infinity::usual});
  }
  return tensors;
}

}  // namespace

void find_non_finite(const Target& target, const std::vector<size_t>& models, bool strict, Job& job,
                     VerifyReport& report) {
  struct Task {
    size_t tensor;
    Range range;
    CastTally met = {};
  };
  const std::vector<Checked> tensors = tensors_to_check(target, models);
  std::vector<Task> tasks;
  for (size_t i = 0; i < tensors.size(); ++i) {
    for (const Range range : cut({0, tensors[i].values.count()}, 16 * kChunkElements)) tasks.push_back({i, range});
    job.expect(tensors[i].values.byte_count());
  }
  job.for_each(tasks.size(), [&](size_t index) {
    const Tensor& values = tensors[tasks[index].tensor].values;
    const Buffer block(128 << 10);
    for (const Range range : cut(tasks[index].range, static_cast<int64_t>(block.size() / size_of(values.dtype)))) {
      read_as(values, range, values.dtype, block.data(), tasks[index].met);
    }
    job.advance(bytes_of(tasks[index].range.count, values.dtype));
  });
  std::map<size_t, CastTally> totals;
  for (const Task& task : tasks) totals[task.tensor].merge(task.met);
  for (const auto& [index, met] : totals) {
    const Checked& tensor = tensors[index];
    const std::string remedy = "replace it with 'pt2 apply-delta'";
    if (met.nan > 0)
      add_fault(report, tensor.label, fmt::format("{} {}", tensor.holds, counted(met.nan, "NaN")), remedy);
    if (met.infinite > 0 && tensor.infinity != Checked::Infinity::usual)
      add_finding(report, strict || tensor.infinity == Checked::Infinity::fault, tensor.label,
                  fmt::format("{} {}", tensor.holds, counted(met.infinite, "infinite value")), remedy);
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
