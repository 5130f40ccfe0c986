#include "pt2kit/extract.h"

#include "formats/support/text.h"
#include "lib/extract/extracted_parts.h"
#include "lib/extract/folder_extraction.h"
#include "lib/extract/sharding.h"
#include "lib/logical/find_quantized.h"
#include "lib/match/name_matcher.h"
#include "lib/match/tensor_map.h"
#include "lib/match/ties.h"
#include "lib/open/model_files.h"
#include "lib/sink/checkpoint_output.h"

namespace pt2kit {
namespace {

bool keeps_every_name(const TensorSet& set, const NameRules& rules) {
  return rules.rename.empty() && rules.rename_regex.empty() && rules.map.empty() && rules.only.empty() &&
         std::ranges::all_of(set.tensors, [&, parts = ExtractedParts(set)](const NamedTensor& item) {
           return parts.is_selected(item, rules);
         });
}

/// Writes each model where its loader looks for it, and the folder's other files beside them.
ChangeReport extract_folder(Operation& operation, const Source& source, const Path& output, ExtractOptions options) {
  std::map<std::string, Bytes> files = files_of_model(operation, source.set);
  std::erase_if(files, [&](const auto& file) { return matches_any(options.names.exclude, file.first); });
  options.names.exclude.clear();
  std::vector<ExtractedModel> models;
  if (!options.no_weights) models = plan_models(source, options);
  for (auto& [file, extraction, may_be_sharded] : models) {
    operation.create_folders_for(output, file);
    write_checkpoint(operation, output / file, may_be_sharded ? options.max_shard_bytes : 0, extraction);
  }
  const std::string prefix = source.set.chosen_model + "/";
  for (const auto& [stored, content] : files) {
    const size_t skipped = stored.starts_with(prefix) ? prefix.size() : 0;
    const Path name = stored.substr(skipped);
    // A folder may be converted where it lies, and then has its files already.
    const Bytes written =
        is_same_file(content->name(), output / name) ? nullptr : extracted_file(name, content, options);
    if (!written) continue;
    if (name.filename() == kTokenizerConfigName) {
      for (const std::string& stale : files_overriding_tokenizer(files, stored))
        operation.remove_afterwards(output / stale.substr(skipped));
    }
    operation.create_folders_for(output, name);
    operation.create(output / name, OutputFile::Links::replace).write_all(0, *written);
  }
  ChangeReport report;
  operation.finish(report.warnings, [&] { report = judge_models(models, options); });
  return report;
}

}  // namespace

ChangeReport extract(const Path& source_path, const Path& output, const ExtractOptions& options,
                     const Execution& execution) {
  const bool by_rank = asks_for_shard(options.shard);
  return operate(execution, by_rank ? OnDamage::ignore : OnDamage::fail, [&](Operation& operation) {
    refuse_named_ties(options.names);
    if (by_rank && options.max_shard_bytes != 0) fail_usage("--shard and --max-shard-size cannot be combined");
    operation.follow(options, options.names.exclude);
    Location& location = locate(operation, source_path, options.no_weights ? Needs::names : Needs::values);
    Source source = open_weights(operation, location, options.model, options.names.key);
    operation.inherit_permissions();
    if (options.no_weights) {
      if (!source.set.is_folder) fail_usage("{} is not a model's folder, so it has only weights", source.set.name);
      operation.create_folder(output.has_filename() ? output : output.parent_path());
      return extract_folder(operation, source, output, options);
    }
    if (options.dequantize)
      source.set = dequantized(source.set, find_quantized(source.set), [](const QuantizedWeight&) { return true; });
    source.set = mapped(std::move(source.set), options.names.map, operation.inputs());
    if (!output.has_filename()) operation.create_folder(output.parent_path());
    if (is_folder(output) && source.set.is_folder && !by_rank && keeps_every_name(source.set, options.names))
      return extract_folder(operation, source, output, options);
    Extraction extraction = plan_extraction(source, options);
    const Path path = checkpoint_path(output, options.shard);
    if (source.archive) spare_placeholder_values(path, *source.archive);
    write_checkpoint(operation, path, options.max_shard_bytes, extraction);
    operation.finish(extraction.report.warnings, [&] { judge(extraction, options); });
    return std::move(extraction.report);
  });
}

}  // namespace pt2kit
