#include "formats/io/buffer.h"
#include "lib/describe/checks.h"

#include <algorithm>
#include "formats/support/text.h"
#include "lib/checks/value_rules.h"

namespace pt2kit {

void find_non_finite(const Target& target, const std::vector<size_t>& models, bool are_allowed, Job& job,
                     VerifyReport& report) {
  std::vector<StoredValues> tensors = stored_floats(target, models);
  count_non_finite(tensors, job);
  for (const StoredValues& tensor : tensors) {
    if (const std::string forbidden = forbidden_values(tensor.met); !forbidden.empty())
      add_finding(report, !are_allowed, tensor.met.label, fmt::format("{} {}", tensor.met.holds, forbidden),
                  "replace it with 'pt2 apply-delta'");
  }
}

void check_patched_weights(const Target& version, const Job& job) {
  std::vector<std::pair<const StorageView*, Range>> chunks;
  for (const WeightId id : version.tensor_ids(version.select_models({}))) {
    for (const StorageView& view : version.at(id).views) {
      if (!version.storages[view.storage].is_patched) continue;
      for (const Range chunk : cut({0, view.layout.count()}, kChunkElements)) chunks.emplace_back(&view, chunk);
    }
  }
  job.for_each(chunks.size(), [&](size_t index) {
    const auto& [view, chunk] = chunks[index];
    version.values_of(*view).read(chunk, Buffer(bytes_of(chunk.count, view->dtype)).data());
  });
}

void report_damage(const std::vector<std::string>& damaged, const Target* target, VerifyReport& report) {
  std::map<std::string, std::vector<std::string>> tensors_in;
  for (const WeightId id : target != nullptr && !damaged.empty() ? target->tensor_ids(target->select_models(""))
                                                                 : std::vector<WeightId>()) {
    for (const StorageView& view : target->at(id).views)
      tensors_in[target->storages[view.storage].bytes->name()].push_back(target->label_of(id));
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
