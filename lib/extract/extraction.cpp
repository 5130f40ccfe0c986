#include "lib/extract/extraction.h"

#include <utility>
#include "formats/checkpoint/checkpoint.h"
#include "formats/io/json.h"
#include "formats/support/text.h"
#include "lib/checks/judge.h"
#include "lib/extract/dtype_choice.h"
#include "lib/extract/extracted_parts.h"
#include "lib/extract/sharding.h"
#include "lib/logical/scales.h"
#include "lib/match/name_matcher.h"
#include "lib/plan/target_rules.h"

namespace pt2kit {
namespace {

/// An archive's weights by the names that they have as a source.
std::unordered_map<std::string, WeightId> weights_by_name(const Source& source) {
  std::unordered_map<std::string, WeightId> ids;
  if (!source.archive) return ids;
  const Archive& archive = *source.archive;
  for (const WeightId id : archive.tensor_ids(archive.select_models({})))
    ids.emplace(archive.models[id.model].name + ":" + archive.at(id).name, id);
  return ids;
}

/// Codes of a scheme that no file describes are still codes, and `--dequantize` promises values.
void check_not_left_encoded(const NamedTensor& item, const ScaleFinder& scales, Faults& faults) {
  if (!item.unreadable.empty() || !could_be_codes(item.tensor.dtype)) return;
  // Bytes and integers are often masks or ids, with unrelated floats beside them.
  const std::string scale = is_floating(item.tensor.dtype) || item.tensor.dtype == DType::int8
                                ? scales.scale_of(item)
                                : scales.named_scale_of(item);
  if (!scale.empty())
    faults.add("{}: it holds codes with the scale {}, in a scheme that neither its names nor a config.json identify",
               item.name, scale);
}

std::vector<OutputTensor> choose_tensors(const Source& source, const ExtractedParts& parts,
                                         const ExtractOptions& options, ChangeReport& report) {
  const TensorSet& set = source.set;
  DtypeChoice dtypes(set, chosen_dtype(options.dtype));
  const std::unordered_map<std::string, WeightId> weights = weights_by_name(source);
  const ScaleFinder scales(set);
  std::vector<OutputTensor> tensors;
  Faults faults;
  for (const NamedTensor& item : set.tensors) {
    if (!item.accessory_of.empty() || !parts.is_selected(item, options.names)) continue;
    const DType from = item.tensor.dtype;
    const bool is_part = parts.has(item.name);
    const DType to = !is_part || is_narrow(from) ? dtypes.dtype_for(item) : from;
    if (options.dequantize) check_not_left_encoded(item, scales, faults);
    if (is_part && to != from) faults.advise("'pt2 extract --dequantize' writes the values of quantized weights.");
    if (!item.unreadable.empty()) faults.add("{}: it is {}", item.name, item.unreadable);
    if (info(to).safetensors_name.empty()) faults.add("{}: safetensors cannot hold {}", item.name, name_of(to));
    try {
      check_cast(from, to, cast_needs_scale(from, to) ? scales.scale_of(item) : "");
    } catch (const Error& error) {
      faults.add_error(item.name, error);
    }
    const auto weight = weights.find(item.model + ":" + item.bare_name());
    tensors.push_back({.name = item.name,
                       .values = item.tensor,
                       .dtype = to,
                       .allowed = weight != weights.end() && source.archive
                                      ? allowed_infinities(*source.archive, weight->second)
                                      : allowed_infinities(item.name)});
  }
  dtypes.report_kept(report);
  faults.advise("--exclude GLOB leaves tensors out.");
  faults.refuse_if_any(fmt::format("cannot extract from {}", set.name));
  if (tensors.empty())
    refuse("{} has no tensor to extract{}", set.name, options.names.only.empty() ? "" : " that matches --only");
  return tensors;
}

/// Cuts the tables down to this rank's rows, and says where each tensor of the file belongs.
Metadata keep_own_rows(std::vector<OutputTensor>& tensors, const std::set<std::string>& tables, const Shard& shard) {
  Json offsets = Json::object();
  Json shapes = Json::object();
  std::vector<OutputTensor> kept;
  for (OutputTensor& tensor : tensors) {
    const bool is_table = tables.contains(tensor.source_name);
    if (!is_table && shard.rank != 0) continue;
    Shape origin(tensor.values.shape.size());
    add_member(shapes, tensor.name, tensor.values.shape);
    if (is_table) {
      const Range rows = shard_rows(shard, tensor.values.shape[0]);
      origin[0] = rows.first;
      tensor.values = tensor.values.rows(rows);
    }
    add_member(offsets, tensor.name, {{"saved_offsets", origin}});
    kept.push_back(std::move(tensor));
  }
  tensors = std::move(kept);
  return {{kShardingKey, dump_json(offsets)}, {kWholeShapesKey, dump_json(shapes)}, {"DCP_VERSION", "1.0"}};
}

void warn_of_constants(const Archive& archive, Extraction& extraction) {
  std::unordered_set<std::string> constants;
  for (const WeightId id : archive.tensor_ids(archive.select_models({}))) {
    if (archive.at(id).in_constants()) constants.insert({archive.at(id).name, archive.label_of(id)});
  }
  std::vector<std::string> written;
  for (const OutputTensor& tensor : extraction.tensors) {
    if (constants.contains(tensor.name)) written.push_back(tensor.name);
  }
  if (written.empty()) return;
  extraction.report.warnings.push_back(
      fmt::format("no state dict has {}, so load_model and load_state_dict need strict=False; --exclude leaves "
                  "non-persistent buffers and constants out",
                  first_few(std::move(written))));
}

void rename_tensors(Extraction& extraction, const ExtractedParts& parts, const NameMatcher& matcher) {
  std::unordered_set<std::string> taken;
  for (OutputTensor& tensor : extraction.tensors) {
    tensor.source_name = std::exchange(tensor.name, parts.rename(tensor.name, matcher));
    if (!taken.insert(tensor.name).second) refuse("the rules give two tensors the name {}", printable(tensor.name));
  }
  matcher.warn_of_idle_rules(extraction.report.warnings);
}

}  // namespace

Extraction plan_extraction(const Source& source, const ExtractOptions& options) {
  const ExtractedParts parts(source.set);
  Extraction extraction{source.set.name, {}};
  extraction.report.warnings = source.set.warnings;
  std::ranges::copy(source.set.idle_map_rules, std::back_inserter(extraction.report.warnings));
  extraction.tensors = choose_tensors(source, parts, options, extraction.report);
  if (source.archive) warn_of_constants(*source.archive, extraction);
  const NameMatcher matcher(parts.with_float_names(), options.names);
  rename_tensors(extraction, parts, matcher);
  if (const auto record = source.set.metadata.find(kAdaptersKey); record != source.set.metadata.end())
    extraction.metadata.insert(*record);
  if (asks_for_shard(options.shard)) {
    // A distributed checkpoint has no way to record a tie, so each name is written.
    const auto tables = choose_tables(options.shard, source.set, source.archive ? &*source.archive : nullptr);
    extraction.metadata.merge(keep_own_rows(extraction.tensors, tables, options.shard));
    extraction.metadata[kSourceKey] = source_fingerprint(source, tables, options.shard);
    extraction.report.notes.emplace_back(kPartialReadNote);
    return extraction;
  }
  Metadata ties = drop_tied(extraction.tensors);
  for (const auto& [dropped, kept] : ties)
    extraction.report.notes.push_back(fmt::format("{} is tied to {}, and stored once", dropped, kept));
  extraction.metadata.merge(parts.descriptions(extraction.tensors, matcher));
  extraction.metadata.merge(ties);
  return extraction;
}

void judge(Extraction& extraction, const ValueRules& rules) {
  Faults faults;
  for (const OutputTensor& tensor : extraction.tensors) {
    const EditTally& tally = tensor.outcome->tally();
    judge_values({.label = tensor.name,
                  .source = extraction.source,
                  .from = tensor.values.dtype,
                  .to = tensor.dtype,
                  .tally = tally.cast,
                  .allowed = tensor.allowed},
                 rules, faults, extraction.report);
    extraction.report.changes.push_back(with_tally({.name = tensor.name,
                                                    .source = extraction.source,
                                                    .source_name = tensor.source_name,
                                                    .form = name_of(Form::whole),
                                                    .from = std::string(name_of(tensor.values.dtype)),
                                                    .to = std::string(name_of(tensor.dtype)),
                                                    .elements = static_cast<uint64_t>(tensor.values.count())},
                                                   tally));
  }
  faults.refuse_if_any(fmt::format("cannot extract from {}", extraction.source));
}

}  // namespace pt2kit
