#include "pt2kit/extract.h"

#include <deque>
#include <utility>

#include "formats/checkpoint/checkpoint.h"
#include "formats/checkpoint/scales.h"
#include "formats/io/json.h"
#include "formats/support/text.h"
#include "lib/match/name_matcher.h"
#include "lib/match/tensor_map.h"
#include "lib/open/output_guards.h"
#include "lib/open/weight_source.h"
#include "lib/plan/sharding.h"
#include "lib/sink/safetensors_output.h"

namespace pt2kit {
namespace {

using Metadata = std::map<std::string, std::string>;

std::optional<DType> chosen_dtype(std::string name) {
  if (name.empty()) return std::nullopt;
  if (name.starts_with("torch.")) name.erase(0, name.find('.') + 1);
  const auto dtype = find_dtype(&DTypeInfo::name, name);
  if (dtype && is_floating(*dtype)) return dtype;
  std::vector<std::string> known;
  for (const DTypeInfo& row : all_dtypes()) {
    if (is_floating(row.dtype)) known.emplace_back(row.name);
  }
  fail_usage("--dtype {} is not a floating dtype; expected one of {}", name, join(known, ", "));
}

std::vector<OutputTensor> choose_tensors(const TensorSet& set, const ExtractOptions& options) {
  const std::optional<DType> dtype = chosen_dtype(options.dtype);

  std::vector<OutputTensor> tensors;
  Faults faults;
  for (const NamedTensor& item : set.tensors) {
    if (!is_selected(item.model, item.bare_name(), options.names.only, options.names.exclude)) continue;
    const DType from = item.tensor.dtype;
    const DType to = is_floating(from) && !item.tensor.shape.empty() ? dtype.value_or(from) : from;
    if (!item.unreadable.empty()) faults.add("{}: it is {}", item.name, item.unreadable);
    if (info(to).safetensors_name.empty()) faults.add("{}: safetensors cannot hold {}", item.name, name_of(to));
    if (!item.scale.empty() && cast_needs_scale(from, to)) {
      faults.add("{}: casting {} to {} would ignore its scale {}", item.name, name_of(from), name_of(to), item.scale);
    }
    tensors.push_back({item.name, item.tensor, to});
  }
  faults.advise("--exclude GLOB leaves tensors out.");
  faults.refuse_if_any(fmt::format("cannot extract from {}", set.name));
  if (tensors.empty())
    refuse("{} has no tensor to extract{}", set.name, options.names.only.empty() ? "" : " that matches --only");
  return tensors;
}

/// Cuts the tables down to this rank's rows, and says where each tensor of the file belongs.
Metadata keep_own_rows(std::vector<OutputTensor>& tensors, const std::vector<bool>& is_table, const Shard& shard) {
  Json offsets = Json::object();
  Json shapes = Json::object();
  std::vector<OutputTensor> kept;
  for (size_t i = 0; i < tensors.size(); ++i) {
    OutputTensor& tensor = tensors[i];
    if (!is_table[i] && shard.rank != 0) continue;
    Shape origin(tensor.values.shape.size());
    add_member(shapes, tensor.name, tensor.values.shape);
    if (is_table[i]) {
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

Path output_file(const Path& output, const Shard& shard) {
  if (std::error_code ignored; std::filesystem::is_directory(output, ignored)) {
    return output / (shard.count == 0 ? "model.safetensors"
                                      : fmt::format("shard-{:05}-model-00001-of-00001.safetensors", shard.rank + 1));
  }
  if (!output.has_filename()) fail_not_found("the folder {} does not exist", output.string());
  return output;
}

Path index_beside(const Path& path) { return parent_folder(path) / (path.stem().string() + ".safetensors.index.json"); }

/// Readers of a folder differ on which counts when it has both a single file and an index.
void refuse_other_form(const Path& other) {
  if (std::error_code ignored; std::filesystem::exists(other, ignored))
    refuse("{} is there already, and would be read instead of the new weights; remove it, or choose another output",
           other.string());
}

std::vector<std::span<const OutputTensor>> split_by_size(std::span<const OutputTensor> tensors, uint64_t max_bytes) {
  std::vector<std::span<const OutputTensor>> groups;
  while (!tensors.empty()) {
    size_t count = 1;
    for (uint64_t size = tensors[0].byte_count();
         count < tensors.size() && (size += tensors[count].byte_count()) <= max_bytes;)
      ++count;
    groups.push_back(tensors.first(count));
    tensors = tensors.subspan(count);
  }
  return groups;
}

/// Adds numbered files, and their index last, so that it never names a file that is not there yet.
uint64_t write_indexed(const Path& path, const std::vector<OutputTensor>& tensors, const Metadata& ties,
                       uint64_t max_bytes, std::deque<OutputFile>& files, Job& job) {
  constexpr size_t kMostOpenFiles = 200;  // A process may often have only 1,024.
  const auto groups = split_by_size(tensors, max_bytes);
  Json weight_map = Json::object();
  uint64_t written = 0;
  uint64_t total = 0;
  for (size_t i = 0; i < groups.size(); ++i) {
    const std::string name = fmt::format("{}-{:05}-of-{:05}.safetensors", path.stem().string(), i + 1, groups.size());
    for (const OutputTensor& tensor : groups[i]) {
      add_member(weight_map, tensor.name, name);
      total += tensor.byte_count();
    }
    written += write_safetensors(files.emplace_back(parent_folder(path) / name), groups[i], ties, job);
    if (files.size() > kMostOpenFiles) files.back().set_aside();
  }
  const std::string index = Json{{"metadata", {{"total_size", total}}}, {"weight_map", std::move(weight_map)}}.dump(
                                2, ' ', false, Json::error_handler_t::replace) +
                            "\n";
  files.emplace_back(index_beside(path)).write(0, as_bytes(index));
  return written + index.size();
}

void warn_of_stale_shards(const Path& path, size_t count, ChangeReport& report) {
  uint64_t stale = 0;
  std::error_code error;
  for (std::filesystem::directory_iterator item(parent_folder(path), error), end; !error && item != end;
       item.increment(error)) {
    const std::string name = item->path().filename();
    if (name.starts_with(path.stem().string()) &&
        matches_any({"-[0-9]*-of-[0-9]*.safetensors"}, name.substr(path.stem().string().size())) &&
        !name.ends_with(fmt::format("{:05}.safetensors", count)))
      ++stale;
  }
  if (stale > 0)
    report.warnings.push_back(fmt::format("{} also holds {} of an earlier run, which the new index does not name",
                                          parent_folder(path).string(), counted(stale, "shard")));
}

void report_casts(const std::vector<OutputTensor>& tensors, const std::string& source, bool saturate,
                  ChangeReport& report) {
  Faults faults;
  for (const OutputTensor& tensor : tensors) {
    const EditTally& tally = tensor.outcome->tally();
    judge_cast(tensor.name, tally, source, tensor.values.dtype, tensor.dtype, saturate, faults);
    if (tally.cast.nan > 0)
      report.warnings.push_back(fmt::format("{} holds {}", tensor.name, counted(tally.cast.nan, "NaN")));
    report.changes.push_back({"", tensor.name, source, tensor.source_name, "whole",
                              std::string(name_of(tensor.values.dtype)), std::string(name_of(tensor.dtype)),
                              static_cast<uint64_t>(tensor.values.count()), tally.cast.max_error, tally.cast.flushed,
                              tally.cast.overflow, tally.cast.nan});
  }
  faults.refuse_if_any(fmt::format("cannot extract from {}", source));
}

}  // namespace

ChangeReport extract(const Path& source, const Path& output, const ExtractOptions& options,
                     const Execution& execution) {
  const bool by_rank = asks_for_shard(options.shard);
  if (!options.names.ties.empty()) fail_usage("a tie is known from the files here, and cannot be given");
  if (by_rank && options.max_shard_bytes != 0) fail_usage("--shard and --max-shard-size cannot be combined");
  Job job(execution);
  CrcAudit audit;
  ChangeReport report;
  WeightSource side = open_weight_source(source, options.model, options.names.key, by_rank ? nullptr : &audit, job);

  if (!options.names.map.empty()) apply_tensor_map(options.names.map, side.set);
  std::vector<OutputTensor> tensors = choose_tensors(side.set, options);
  const Path path = output_file(output, options.shard);
  spare_inputs(path, {options.names.map, output_file(source, {})});
  if (side.archive) spare_placeholder_values(path, *side.archive);

  const std::set<std::string> tables =
      by_rank ? choose_tables(options.shard, side.set, side.archive ? &*side.archive : nullptr)
              : std::set<std::string>();
  const NameMatcher matcher(side.set, options.names);
  std::vector<bool> is_table;
  std::unordered_set<std::string> taken;
  for (OutputTensor& tensor : tensors) {
    is_table.push_back(tables.contains(tensor.name));
    tensor.source_name = std::exchange(tensor.name, matcher.rename(tensor.name));
    if (!taken.insert(tensor.name).second) refuse("the rules give two tensors the name {}", printable(tensor.name));
  }
  report.warnings = side.set.warnings;
  matcher.warn_of_idle_rules(report.warnings);
  // A distributed checkpoint has no way to record a tie.
  const Metadata metadata = by_rank ? keep_own_rows(tensors, is_table, options.shard) : drop_tied(tensors);
  if (by_rank) report.notes.emplace_back(kPartialReadNote);
  for (const auto& [dropped, kept] : by_rank ? Metadata() : metadata)
    report.notes.push_back(fmt::format("{} is tied to {}, and stored once", dropped, kept));

  refuse_other_form(options.max_shard_bytes == 0 ? index_beside(path) : path);
  std::deque<OutputFile> files;
  report.bytes_written = options.max_shard_bytes == 0
                             ? write_safetensors(files.emplace_back(path), tensors, metadata, job)
                             : write_indexed(path, tensors, metadata, options.max_shard_bytes, files, job);
  audit.finish(job);
  if (options.max_shard_bytes != 0) warn_of_stale_shards(path, files.size() - 1, report);
  report_casts(tensors, side.set.name, options.saturate, report);
  for (const OutputFile& file : files) file.sync();
  job.check_cancelled();
  for (OutputFile& file : files) file.publish();
  return report;
}

}  // namespace pt2kit
