#include "lib/sink/packed_output.h"

#include "formats/io/buffer.h"
#include "lib/plan/planned_values.h"

namespace pt2kit {
namespace {

struct PackTask {
  size_t tensor;
  Range range;
  PackedChunk record = {};
  std::string payload = {};
};

void pack_chunk(const Packing::Subject& subject, const PackedTensor& tensor, PackTask& task) {
  const Buffer before(bytes_of(task.range.count, tensor.dtype));
  const Buffer after(before.size());
  subject.before.read(task.range, before.data());
  const uint64_t base_hash = hash_of(before.span());
  subject.after.read(task.range, after.data());
  CodedChunk coded = encode_chunk(tensor.dtype, before.data(), after.data(), task.range, row_length_of(tensor.shape));
  task.record = {.base_hash = base_hash,
                 .result_hash = coded.changed == 0 ? base_hash : hash_of(after.span()),
                 .changed = coded.changed,
                 .size = static_cast<uint32_t>(coded.payload.size()),
                 .mode = coded.mode};
  task.payload = std::move(coded.payload);
}

/// Chunks are coded in batches on all threads and written in order, so the file does not depend on their number.
void pack(Packing& packing, PackedWriter& writer, Job& job) {
  constexpr uint64_t kBatchBytes = uint64_t{48} << 20;
  std::vector<PackTask> batch;
  uint64_t batch_bytes = 0;
  const auto run_batch = [&] {
    job.for_each(batch.size(), [&](size_t i) {
      pack_chunk(packing.subjects[batch[i].tensor], packing.tensors[batch[i].tensor], batch[i]);
    });
    for (const PackTask& task : batch) {
      writer.add_payload(task.payload);
      packing.tensors[task.tensor].chunks.push_back(task.record);
    }
    job.advance(std::exchange(batch_bytes, 0));
    batch.clear();
  };
  for (size_t index = 0; index < packing.tensors.size(); ++index) {
    for (const Range range : cut({0, element_count(packing.tensors[index].shape)}, kChunkElements)) {
      batch.push_back({index, range});
      batch_bytes += bytes_of(range.count, packing.tensors[index].dtype);
      if (batch_bytes >= kBatchBytes) run_batch();
    }
  }
  run_batch();
}

/// The weights that change. To make a modified version exact again, an undo must check all the others too.
std::set<WeightId> weights_to_undo(const Plan& plan, const Notes& before) {
  const Target& target = plan.source();
  const bool changes_any = std::ranges::any_of(plan.changes, &Change::elements);
  std::set<WeightId> ids;
  for (const Change& change : plan.changes) {
    if (change.elements > 0 || !changes_any) ids.insert(change.id);
  }
  if (!before.version || before.is_modified || !plan.notes.is_modified) return ids;
  for (const WeightId id : target.tensor_ids(plan.models)) {
    if (!target.at(id).homes.empty() && !target.at(id).in_constants()) ids.insert(id);
  }
  return ids;
}

Metadata undo_metadata(const Notes& base, const Notes& result) {
  Metadata metadata;
  if (base.version) metadata[kBaseVersionKey] = *base.version;
  if (base.version || result.version) metadata[kVersionKey] = result.version.value_or("");
  if (base.version && base.is_modified) metadata[kBaseModifiedKey] = "1";
  if (result.version && result.is_modified) metadata[kModifiedKey] = "1";
  if (!base.adapters.empty() || !result.adapters.empty()) {
    metadata[kAdaptersKey] = dump_json(result.adapters.json());
    metadata[kBaseAdaptersKey] = dump_json(base.adapters.json());
  }
  return metadata;
}

}  // namespace

uint64_t write_packed(const OutputFile& file, Packing& packing, Metadata metadata, Job& job) {
  PackedWriter writer(file, std::move(metadata));
  job.expect(packing.weight_bytes);
  pack(packing, writer, job);
  return writer.finish(packing.listed_tensors());
}

void write_undo(Operation& operation, Plan& plan, const Notes& notes, const Path& path) {
  const Target& target = plan.source();
  PlannedValues planned(plan);
  Packing packing;
  for (const WeightId id : weights_to_undo(plan, notes)) {
    const Tensor present = target.values_of(target.at(id).homes[0]);
    packing.add(target.label_of(id), {planned.of(id), present});
  }
  write_packed(operation.create(path), packing, undo_metadata(plan.notes, notes), operation.job());
  const bool changes_values = std::ranges::any_of(packing.tensors, [](const PackedTensor& tensor) {
    return std::ranges::any_of(tensor.chunks, &PackedChunk::changed);
  });
  // A second run of the same line must not lose the undo of the first.
  const bool keeps_old = !changes_values && is_present(path);
  if (keeps_old) operation.discard_last_output();
  plan.report.notes.push_back(keeps_old ? fmt::format("no value changes, so {} is left as it is", path.string())
                                        : fmt::format("applying {} undoes this", path.string()));
}

}  // namespace pt2kit
