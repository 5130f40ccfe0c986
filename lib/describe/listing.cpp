#include "lib/describe/listing.h"

#include "formats/checkpoint/components.h"
#include "formats/pt2/weight_config.h"
#include "formats/support/text.h"
#include "lib/describe/delta_info.h"
#include "lib/describe/model_info.h"
#include "lib/describe/statistics.h"
#include "lib/logical/find_quantized.h"

namespace pt2kit {
namespace {

/// The values behind each listed tensor, model by model. An entry is absent if there are no values to read.
using ListedValues = std::vector<std::vector<std::optional<Tensor>>>;

std::vector<std::string> other_entries(const Archive& archive) {
  std::set<std::string> known;
  for (const Storage& storage : archive.storages) known.insert(archive.container.entries[storage.entry].name);
  for (const Model& model : archive.models) {
    if (model.has_xl_config) known.insert(xl_config_entry(model.name));
  }
  std::vector<std::string> names;
  for (const Entry& entry : archive.container.entries) {
    if (!known.contains(entry.name) &&
        matches_any({"extra/*", "extra_files/*", "xl_model_weights/*", "data/executorch/*"}, entry.name))
      names.push_back(entry.name);
  }
  return names;
}

/// A stored tensor that has a quantized weight's name stands for that weight. Other quantized weights are listed after
/// the stored tensors, with no bytes.
void list_quantized(const QuantizedWeights& weights, ModelInfo& model, std::vector<std::optional<Tensor>>& values) {
  if (weights.empty()) return;
  std::unordered_map<std::string, size_t> positions;
  for (size_t i = 0; i < model.tensors.size(); ++i) positions.emplace(model.tensors[i].name, i);
  for (const auto& weight : weights) {
    const auto [position, is_new] = positions.emplace(weight->name, model.tensors.size());
    if (is_new) {
      const TensorInfo codes = model.tensors[positions.at(weight->parts[0].name)];
      model.tensors.push_back({.name = weight->name,
                               .kind = codes.kind,
                               .dtype = codes.dtype,
                               .shape = weight->shape,
                               .strides = Layout::row_major(weight->shape).strides,
                               .device = codes.device});
      values.emplace_back();
    }
    TensorInfo& tensor = model.tensors[position->second];
    tensor.scheme = weight->scheme;
    for (const QuantizedPart& part : weight->parts) tensor.parts.push_back(part.name);
    if (tensor.note.empty()) tensor.note = weight->is_known() ? weight->scheme : unknown_scheme_text(*weight);
    if (weight->values) values[position->second] = weight->values;
  }
}

InspectReport describe_archive(const Archive& archive, const InspectOptions& options, ListedValues& values) {
  InspectReport report;
  report.kind = "archive";
  const bool is_legacy =
      std::ranges::any_of(archive.models, [](const Model& model) { return !model.legacy_entries.empty(); });
  report.layout = archive.container.top.empty() ? "2.7-" : is_legacy ? "2.8" : "2.9+";
  report.version = archive.provenance.version;
  report.modified = archive.provenance.is_modified;
  report.other_entries = other_entries(archive);
  for (const Entry& entry : archive.container.entries) report.bytes += entry.bytes->size();
  if (archive.container.zip) report.bytes = archive.container.zip->file->size();
  if (const auto& dropped = archive.container.dropped; !dropped.empty()) {
    report.warnings.push_back(
        fmt::format("PyTorch will refuse {} that the archive holds, such as {}; any pt2 command with -o drops them",
                    counted(dropped.size(), "stray file"), dropped.front()));
  }
  const LogicalWeights logical(archive);
  for (const size_t index : archive.select_models(options.model)) {
    const Model& model = archive.models[index];
    report.models.push_back(describe_model(archive, model, options.graph, report.warnings));
    describe_weights(archive, logical, index, report.models.back());
    auto& listed = values.emplace_back();
    for (const Weight& weight : model.weights)
      listed.push_back(weight.views.empty() ? std::nullopt : std::optional(archive.values_of(weight.views[0])));
    list_quantized(find_quantized(archive, index), report.models.back(), listed);
  }
  return report;
}

void describe_set(const TensorSet& set, ModelInfo& model, std::vector<std::optional<Tensor>>& listed) {
  for (const NamedTensor& item : set.tensors) {
    TensorInfo& tensor = model.tensors.emplace_back();
    const bool readable = item.unreadable.empty() && !item.tensor.pieces.empty();
    tensor.name = item.name;
    tensor.kind = "tensor";
    tensor.dtype = item.dtype_name();
    tensor.shape = item.tensor.shape;
    tensor.strides =
        item.tensor.pieces.size() == 1 ? item.tensor.pieces[0].layout.strides : Layout::row_major(tensor.shape).strides;
    tensor.device = "cpu";
    tensor.bytes = readable ? item.tensor.byte_count() : total_size(item.raw);
    tensor.placeholder = item.unreadable == kNoValues;
    tensor.note = item.implied ? "tied to " + set.metadata.at(item.name) : item.unreadable;
    if (!item.implied) model.weight_bytes += tensor.bytes;
    listed.push_back(readable ? std::optional(item.tensor) : std::nullopt);
  }
  list_quantized(find_quantized(set), model, listed);
}

InspectReport describe_delta(const DeltaFile& delta, const std::string& chosen, ListedValues& values) {
  InspectReport report;
  const DeltaInfo& explained = report.delta.emplace(explain_delta(delta));
  report.kind = kind_of(delta);
  report.warnings = delta.set.warnings;
  if (delta.set.components.empty()) {
    describe_set(delta.set, report.models.emplace_back(), values.emplace_back());
  } else {
    for (const std::string& name : chosen.empty() ? models_in(delta.set) : std::vector{chosen}) {
      report.models.emplace_back().name = name;
      describe_set(model_of(delta.set, name), report.models.back(), values.emplace_back());
    }
  }
  if (delta.packed || delta.lora) {
    for (const DeltaTensorInfo& tensor : explained.tensors) report.bytes += tensor.bytes;
  } else {
    for (const ModelInfo& model : report.models) report.bytes += model.weight_bytes;
  }
  return report;
}

void select_and_measure(InspectReport& report, ListedValues& values, const InspectOptions& options, Job& job) {
  const auto selected = [&](const std::string& model, const std::string& name) {
    return is_selected(model, name, options.only, options.exclude);
  };
  std::vector<Tensor> measured;
  std::vector<TensorInfo*> owners;
  bool any = false;
  for (size_t index = 0; index < report.models.size(); ++index) {
    std::vector<TensorInfo> all = std::exchange(report.models[index].tensors, {});
    std::vector<TensorInfo>& kept = report.models[index].tensors;
    kept.reserve(all.size());
    for (size_t i = 0; i < all.size(); ++i) {
      if (!selected(report.models[index].name, all[i].name)) continue;
      any = true;
      kept.push_back(std::move(all[i]));
      if (auto& tensor = values[index][i]; options.stats && tensor && tensor->count() > 0) {
        measured.push_back(std::move(*tensor));
        owners.push_back(&kept.back());
      }
    }
  }
  if (report.delta)
    std::erase_if(report.delta->tensors, [&](const DeltaTensorInfo& tensor) { return !selected("", tensor.name); });
  if (!any && !options.only.empty() && (!report.delta || report.delta->tensors.empty()))
    fail_not_found("no tensor matches {}", join(options.only, " or "));
  std::vector<TensorStats> stats = compute_stats(measured, job);
  for (size_t i = 0; i < owners.size(); ++i) owners[i]->stats = std::move(stats[i]);
}

}  // namespace

InspectReport list_archive(const Archive& archive, const InspectOptions& options, Job& job) {
  ListedValues values;
  InspectReport report = describe_archive(archive, options, values);
  select_and_measure(report, values, options, job);
  return report;
}

InspectReport list_delta(const DeltaFile& delta, const InspectOptions& options, Job& job) {
  ListedValues values;
  InspectReport report = describe_delta(delta, options.model, values);
  select_and_measure(report, values, options, job);
  return report;
}

}  // namespace pt2kit
