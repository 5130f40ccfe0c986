#include "pt2kit/make_delta.h"

#include <utility>

#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/support/text.h"
#include "lib/describe/graph_diff.h"
#include "lib/edit/target_rules.h"
#include "lib/match/name_matcher.h"
#include "lib/match/tensor_pairs.h"
#include "lib/open/archive_access.h"
#include "lib/open/delta_file.h"
#include "lib/open/output_guards.h"

namespace pt2kit {
namespace {

/// A tensor on both sides, each read in the dtype that the delta is for.
struct Subject {
  ValueReader before;
  ValueReader after;
  EditTally before_tally = {};
  EditTally after_tally = {};
};

struct DeltaDraft {
  std::vector<PackedTensor> tensors;
  std::vector<Subject> subjects;

  std::unordered_map<std::string, std::vector<size_t>> by_old_values;

  void add(const std::string& name, ValueReader before, ValueReader after) {
    if (!before.source.pieces.empty()) {
      auto& aliases = by_old_values[before.source.alias_key()];
      const auto is_twin = [&](size_t other) {
        return tensors[other].dtype == before.dtype && subjects[other].after.source.is_alias_of(after.source);
      };
      if (const auto twin = std::ranges::find_if(aliases, is_twin); twin != aliases.end())
        return tensors[*twin].tied.push_back(name);
      aliases.push_back(subjects.size());
    }
    tensors.push_back({name, before.dtype, before.shape()});
    subjects.push_back({std::move(before), std::move(after)});
  }
};

/// A checkpoint lacks an archive's constants as a matter of course.
void drop_constants(const Archive& archive, std::vector<TensorPair>& pairs) {
  std::set<std::pair<std::string_view, std::string_view>> constants;
  for (const Model& model : archive.models) {
    for (const Weight& weight : model.weights) {
      if (weight.in_constants) constants.emplace(model.name, weight.name);
    }
  }
  std::erase_if(pairs, [&](const TensorPair& pair) {
    return pair.new_side == nullptr && constants.contains({pair.old_side->model, pair.old_side->bare_name()});
  });
}

/// Whether a delta can carry a pair, or has no need to. Adds a fault if neither.
bool is_carried(const TensorPair& pair, Faults& faults, std::vector<std::string>& warnings) {
  if (pair.old_side == nullptr || pair.new_side == nullptr) {
    faults.add("{}: it was {}", pair.name, pair.old_side == nullptr ? "added" : "removed");
    faults.advise("--only and --exclude choose the tensors, and --rename changes the new side's names.");
    return false;
  }
  const std::string& reason = pair.old_side->unreadable.empty() ? pair.new_side->unreadable : pair.old_side->unreadable;
  if (reason.empty()) return true;
  if (pair.old_side->unreadable != pair.new_side->unreadable) faults.add("{}: on one side it is {}", pair.name, reason);
  if (reason != kNoValues) warnings.push_back(fmt::format("{} is left out: it is {}", pair.name, reason));
  return false;
}

/// Converts both sides as `apply-delta` would for the weights of `model`.
void add_for_archive(const Archive& model, const std::string& model_name, const std::vector<TensorPair>& pairs,
                     const WeightSource& before, const WeightSource& after, DeltaDraft& draft, Faults& faults,
                     std::vector<std::string>& warnings) {
  const NameRules no_rules;
  std::vector<std::string> names;
  for (const TensorPair& pair : pairs) names.push_back(pair.name);
  const std::vector<NameMatch> matches =
      NameMatcher(model, model.select_models(model_name), no_rules).match(names, faults, warnings);
  const TargetRules old_rules = TargetRules(model).for_source(before.set);
  const TargetRules new_rules = old_rules.for_source(after.set);
  for (size_t i = 0; i < pairs.size(); ++i) {
    const auto& target = matches[i].target;
    try {
      if (!target) refuse("{} has no such tensor; --exclude leaves it out", model.name());
      const Weight& weight = weight_at(model, *target);
      const bool is_shared_name = model.models.size() > 1 && pairs[i].name.ends_with(":" + weight.name);
      draft.add(is_shared_name ? pairs[i].name : weight.name,
                old_rules.reader_for(*target, pairs[i].old_side->name, *pairs[i].old_side, weight.meta.layout.shape),
                new_rules.reader_for(*target, pairs[i].new_side->name, *pairs[i].new_side, weight.meta.layout.shape));
    } catch (const Error& error) {
      faults.add_error(pairs[i].name, error);
    }
  }
}

void add_for_checkpoint(const std::vector<TensorPair>& pairs, DeltaDraft& draft, Faults& faults) {
  for (const TensorPair& pair : pairs) {
    const Tensor& old_values = pair.old_side->tensor;
    const Tensor& new_values = pair.new_side->tensor;
    const std::string& scale = pair.new_side->scale.empty() ? pair.old_side->scale : pair.new_side->scale;
    if (old_values.shape != new_values.shape) {
      faults.add("{}: its shape changed from {} to {}", pair.name, shape_text(old_values.shape),
                 shape_text(new_values.shape));
    } else if (!can_cast(new_values.dtype, old_values.dtype)) {
      faults.add("{}: {} cannot be cast to {}", pair.name, name_of(new_values.dtype), name_of(old_values.dtype));
    } else if (!scale.empty() && cast_needs_scale(new_values.dtype, old_values.dtype)) {
      faults.add("{}: casting {} to {} would ignore its scale {}", pair.name, name_of(new_values.dtype),
                 name_of(old_values.dtype), scale);
    } else {
      draft.add(pair.name, {old_values, old_values.dtype}, {new_values, old_values.dtype});
    }
  }
}

struct PackTask {
  size_t tensor;
  Range range;
  PackedChunk record = {};
  std::string payload = {};
  EditTally before_tally = {};
  EditTally after_tally = {};
};

void pack_chunk(const Subject& subject, const PackedTensor& tensor, PackTask& task) {
  const Buffer before(bytes_of(task.range.count, tensor.dtype));
  const Buffer after(before.size());
  subject.before.read(task.range, before.data(), task.before_tally);
  const uint64_t base_hash = hash_of(before.span());
  subject.after.read(task.range, after.data(), task.after_tally);
  CodedChunk coded = encode_chunk(tensor.dtype, before.data(), after.data(), task.range, row_length_of(tensor.shape));
  task.record = {base_hash, coded.changed == 0 ? base_hash : hash_of(after.span()), coded.changed,
                 static_cast<uint32_t>(coded.payload.size()), coded.mode};
  task.payload = std::move(coded.payload);
}

/// Chunks are coded in batches on all threads and written in order, so the file does not depend on their number.
void pack(DeltaDraft& draft, PackedWriter& writer, Job& job) {
  constexpr uint64_t kBatchBytes = uint64_t{48} << 20;
  std::vector<PackTask> batch;
  uint64_t batch_bytes = 0;
  const auto run_batch = [&] {
    job.for_each(batch.size(), [&](size_t i) {
      pack_chunk(draft.subjects[batch[i].tensor], draft.tensors[batch[i].tensor], batch[i]);
    });
    for (const PackTask& task : batch) {
      writer.add_payload(task.payload);
      draft.tensors[task.tensor].chunks.push_back(task.record);
      draft.subjects[task.tensor].before_tally.merge(task.before_tally);
      draft.subjects[task.tensor].after_tally.merge(task.after_tally);
    }
    job.advance(std::exchange(batch_bytes, 0));
    batch.clear();
  };
  for (size_t index = 0; index < draft.tensors.size(); ++index) {
    for (const Range range : cut({0, element_count(draft.tensors[index].shape)}, kChunkElements)) {
      batch.push_back({index, range});
      batch_bytes += bytes_of(range.count, draft.tensors[index].dtype);
      if (batch_bytes >= kBatchBytes) run_batch();
    }
  }
  run_batch();
}

/// Names that are one tensor in an archive cannot be given different results.
void judge_ties(const DeltaDraft& draft) {
  Faults faults;
  for (size_t index = 0; index < draft.tensors.size(); ++index) {
    const auto aliases = draft.by_old_values.find(draft.subjects[index].before.source.alias_key());
    if (aliases == draft.by_old_values.end()) continue;
    const PackedTensor& first = draft.tensors[aliases->second.front()];
    const PackedTensor& tensor = draft.tensors[index];
    if (!std::ranges::equal(first.chunks, tensor.chunks, {}, &PackedChunk::result_hash, &PackedChunk::result_hash))
      faults.add("{}: it is tied to {}, and the new side gives them different values", tensor.name, first.name);
  }
  faults.refuse_if_any("cannot make the delta");
}

void judge_casts(const DeltaDraft& draft, bool saturate, std::vector<std::string>& warnings) {
  Faults faults;
  for (size_t i = 0; i < draft.subjects.size(); ++i) {
    const Subject& subject = draft.subjects[i];
    const std::string& name = draft.tensors[i].name;
    judge_cast(name, subject.before_tally, "the old side", subject.before.source.dtype, subject.before.dtype, saturate,
               faults);
    judge_cast(name, subject.after_tally, "the new side", subject.after.source.dtype, subject.after.dtype, saturate,
               faults);
    if (subject.after_tally.cast.nan > subject.before_tally.cast.nan)
      warnings.push_back(fmt::format("{} gains NaNs, so applying the delta will need --allow-nan", name));
  }
  faults.refuse_if_any("cannot make the delta");
}

}  // namespace

MakeDeltaReport make_delta(const Path& old_path, const Path& new_path, const Path& output,
                           const MakeDeltaOptions& options, const Execution& execution) {
  spare_inputs(output, {old_path, new_path, options.like, options.names.map});
  Job job(execution);
  CrcAudit audit;
  MakeDeltaReport report;
  const WeightSource before = open_weight_source(old_path, options.model, options.names.key, &audit, job);
  WeightSource after = open_weight_source(new_path, options.model, options.names.key, &audit, job);
  std::vector<TensorPair> pairs = pair_tensors(before.set, after.set, options.names, report.warnings);
  if (before.archive && !after.archive) drop_constants(*before.archive, pairs);
  Faults faults;
  for (const std::string& line : graph_differences(before, after, options.model, report.warnings))
    faults.add("{}", line);
  std::erase_if(pairs, [&](const TensorPair& pair) { return !is_carried(pair, faults, report.warnings); });
  DeltaDraft draft;
  const std::optional<Archive> like =
      options.like.empty() ? std::nullopt : std::optional(read_archive(open_to_read(options.like, nullptr, job)));
  if (const auto& model = like ? like : before.archive) {
    add_for_archive(*model, options.model, pairs, before, after, draft, faults, report.warnings);
  } else {
    add_for_checkpoint(pairs, draft, faults);
  }
  if (faults.empty() && draft.tensors.empty()) faults.add("no tensor has values on both sides");
  faults.refuse_if_any(
      fmt::format("a delta cannot carry the change from {} to {}", old_path.string(), new_path.string()));

  std::map<std::string, std::string> metadata;
  if (!options.base_version.empty()) metadata[kBaseVersionKey] = options.base_version;
  if (!options.version.empty()) metadata[kVersionKey] = options.version;
  for (const PackedTensor& tensor : draft.tensors)
    report.weight_bytes += bytes_of(element_count(tensor.shape), tensor.dtype);
  job.expect(report.weight_bytes);
  OutputFile file(output);
  PackedWriter writer(file, std::move(metadata));
  pack(draft, writer, job);
  report.bytes_written = writer.finish(draft.tensors);
  audit.finish(job);
  judge_casts(draft, options.saturate, report.warnings);
  if (before.archive && !like) judge_ties(draft);
  job.check_cancelled();
  file.publish();
  report.delta = explain_packed({nullptr, std::move(draft.tensors)});
  report.delta.base_version = options.base_version;
  report.delta.version = options.version;
  return report;
}

}  // namespace pt2kit
