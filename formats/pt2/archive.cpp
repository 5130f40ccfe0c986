#include "formats/pt2/archive.h"

#include <algorithm>

#include "formats/pt2/archive_builder.h"
#include "formats/pt2/provenance.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

void check_format_entries(const Container& container) {
  const auto expect = [&](const std::string& name, std::string_view wanted) {
    const auto entry = container.find(name);
    const std::string found = entry ? container.entries[*entry].read(limits::kNameBytes) : std::string(wanted);
    if (found != wanted)
      fail_invalid("{}: its {} is '{}', and this pt2kit reads only '{}'", container.name, name, printable(found),
                   wanted);
  };
  expect("archive_format", "pt2");
  expect("archive_version", "0");
  expect("byteorder", "little");
}

std::vector<Model> find_models(const Container& container) {
  std::vector<Model> models;
  std::unordered_map<std::string, size_t> known;
  const auto model_named = [&](const std::string& name) -> Model& {
    const auto [found, is_new] = known.emplace(name, models.size());
    if (is_new) models.emplace_back().name = name;
    return models[found->second];
  };
  for (const Entry& entry : container.entries) {
    const std::string& path = entry.name;
    if (path == kFlatGraphEntry) {
      Model& model = model_named("model");
      model.graph_entry = path;
      model.inputs_entry = "serialized_example_inputs.pt";
      model.legacy_entries = {"serialized_state_dict.pt", "serialized_constants.pt"};
    } else if (path.starts_with(kModelsFolder) && path.ends_with(".json")) {
      Model& model = model_named(path.substr(kModelsFolder.size(), path.rfind('.') - kModelsFolder.size()));
      model.graph_entry = path;
      model.inputs_entry = fmt::format("{}{}.pt", kSampleInputsFolder, model.name);
      if (const std::string weights = fmt::format("{}{}.pt", kWeightsFolder, model.name); container.find(weights)) {
        model.legacy_entries = {weights, fmt::format("{}{}.pt", kConstantsFolder, model.name)};
      }
    } else if (path.starts_with(kCompiledFolder) && path.find('/', kCompiledFolder.size()) != std::string::npos) {
      model_named(std::string(split(path, '/')[2])).compiled.emplace();
    }
  }
  if (models.empty())
    fail_invalid("{} holds no model: it has nothing in {} or {}", container.name, kModelsFolder, kCompiledFolder);
  return models;
}

void read_exported(ArchiveBuilder& builder, Model& model) {
  const Entry& graph = builder.container().require(model.graph_entry);
  model.program = read_program(*graph.bytes, graph.crc);
  (model.legacy_entries.empty() ? read_raw_weights : read_legacy_weights)(builder, model);
  for (Weight& weight : model.weights) {
    const auto input = model.program->weights.find(weight.graph_name());
    const bool in_graph = input != model.program->weights.end();
    weight.expected_device = in_graph ? model.program->values[input->second.value].device() : weight.meta.device;
    weight.kind = in_graph ? input->second.kind : weight.listed_as;
  }
}

}  // namespace

Archive read_archive(Container container, const ReadOptions& options) {
  check_format_entries(container);
  Archive archive;
  archive.name = container.name;
  archive.models = find_models(container);
  archive.provenance = read_provenance(container);
  archive.container = std::move(container);
  ArchiveBuilder builder(archive, options);
  for (Model& model : archive.models) {
    if (!model.graph_entry.empty()) read_exported(builder, model);
  }
  read_xl_weights(builder, archive.models);
  for (Model& model : archive.models) {
    if (model.compiled) read_compiled_weights(builder, model);
  }
  return archive;
}

}  // namespace pt2kit
