#include "formats/checkpoint/components.h"

#include <algorithm>
#include <unordered_set>

#include "formats/checkpoint/lora.h"
#include "formats/checkpoint/safetensors.h"
#include "formats/io/json.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

std::string checked_folder(const std::string& name) {
  const std::string normal = Path(name).lexically_normal().string();
  if (name.empty() || normal == ".") return {};
  if (!stays_inside(name)) fail_invalid("{} lies outside the folder", printable(name));
  return normal.ends_with('/') ? normal.substr(0, normal.size() - 1) : normal;
}

void add_pipeline_parts(const Json& index, std::vector<ListedPart>& parts) {
  for (const auto& [name, value] : to_object(index)) {
    if (!name.starts_with('_') && value.is_array() && value.size() == 2 && value[1].is_string())
      parts.push_back({.folder = checked_folder(name), .is_required = true});
  }
}

void add_module_parts(const Json& modules, std::vector<ListedPart>& parts) {
  for (const Json& module : to_array(modules)) {
    const Json& name = member_or_null(module, "name");
    const Json& type = member_or_null(module, "type");
    parts.push_back({checked_folder(to_text(module.at("path"))), name.is_string() ? to_text(name) : "",
                     type.is_string() && is_word_of("Dense Pooling", leaf_name(to_text(type)))});
  }
}

/// The safetensors of a file beside the main model, if they are a layer of their own. A delta, an adapter, a second
/// copy of the model and a file of data are not.
std::optional<TensorSet> read_head(const Path& file, const TensorSet& main, InputFiles& inputs) {
  const std::string name = file.filename().string();
  if (!name.ends_with(".safetensors") || is_trainer_state(name) || is_copy_of_weights(name) ||
      name.starts_with("adapter_") || inputs.find(file) || inputs.is_folder(file) ||
      std::ranges::count(main.safetensors_files, file.string(), &ByteSource::name) > 0)
    return std::nullopt;
  TensorSet head;
  try {
    head = read_safetensors(inputs.peek(file));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::invalid && error.kind() != ErrorKind::damaged) throw;
    // A file that an update in place has marked is a component, and opening it says what to do.
    if (header_mark(inputs.peek(file)->read_string(0, std::min<uint64_t>(inputs.peek(file)->size(), 16))) ==
        HeaderMark::whole)
      return std::nullopt;
    return open_one_model(file, {{inputs}});
  }
  std::unordered_set<std::string_view> known;
  for (const NamedTensor& item : main.tensors) known.insert(item.name);
  const auto is_foreign = [&](const NamedTensor& item) {
    return known.contains(item.name) || is_lora_factor(item.name);
  };
  const auto is_weight = [](const NamedTensor& item) { return leaf_name(item.name) == "weight"; };
  if (head.metadata.contains(kVersionKey) || std::ranges::any_of(head.tensors, is_foreign) ||
      std::ranges::none_of(head.tensors, is_weight))
    return std::nullopt;
  head = open_checkpoint_file(inputs.open(file), {{inputs}});
  add_tied_names(head);
  return head;
}

void add_component(const Path& top, Component component, TensorSet own, TensorSet& set) {
  if (component.name == kMainModel || component.name.find(':') != std::string::npos)
    fail_invalid("{}: pt2kit cannot name a component {}", top.string(), printable(component.name));
  for (const Bytes& file : own.safetensors_files) {
    const std::string name = Path(file->name()).lexically_relative(top).lexically_normal().string();
    if (name != component.files[0]) component.files.push_back(name);
    set.safetensors_files.push_back(file);
  }
  const std::string prefix = component.name + ":";
  for (const auto& [from, to] :
       {std::pair(&own.tensors, &set.tensors), std::pair(&own.stray_copies, &set.stray_copies)}) {
    for (NamedTensor& item : *from) {
      if (item.implied) set.metadata[prefix + item.name] = prefix + own.metadata.at(item.name);
      item.name.insert(0, prefix);
      item.model = component.name;
      to->push_back(std::move(item));
    }
  }
  check_tensor_count(set.tensors.size());
  std::ranges::move(own.warnings, std::back_inserter(set.warnings));
  std::ranges::move(own.doubts, std::back_inserter(set.doubts));
  set.clues[component.name] = std::move(own.clues[""]);
  set.components.push_back(std::move(component));
}

}  // namespace

std::vector<ListedPart> listed_parts(const Path& folder, const InputFiles& inputs) {
  std::vector<ListedPart> parts;
  for (const Path& file : inputs.list(folder)) {
    if (!is_component_list(file) || inputs.is_folder(file)) continue;
    const Json list = read_json(*inputs.peek(file));
    reading_json(file.string(),
                 [&] { (file.filename() == kModulesName ? add_module_parts : add_pipeline_parts)(list, parts); });
  }
  return parts;
}

void add_components(const Path& folder, const CheckpointOptions& options, TensorSet& set) {
  InputFiles& inputs = options.reading.files;
  const bool has_main = set.clues.contains("");
  for (const Path& file : has_main && !set.safetensors_files.empty() ? inputs.list(folder) : std::vector<Path>()) {
    const std::string name = file.filename().string();
    if (std::optional<TensorSet> head = read_head(file, set, inputs))
      add_component(folder, {name, {name}}, std::move(*head), set);
  }
  for (const ListedPart& part : listed_parts(folder, inputs)) {
    if (part.folder.empty() && has_main) set.clues[""].module = part.module;
    if (set.clues.contains(part.folder) || part.folder.empty() || !inputs.is_folder(folder / part.folder)) continue;
    const std::vector<Path> files = checkpoint_files(folder / part.folder, inputs);
    if (files.empty() || is_component_list(files[0])) continue;
    const Component component{part.folder, {(part.folder / files[0].filename()).string()}};
    add_component(folder, component, open_one_model(folder / part.folder, options), set);
    set.clues[part.folder].module = part.module;
  }
}

void drop_components(TensorSet& set, const std::function<bool(const Component&)>& is_dropped) {
  for (const Component& component : std::exchange(set.components, {})) {
    if (!is_dropped(component)) {
      set.components.push_back(component);
      continue;
    }
    for (auto* tensors : {&set.tensors, &set.stray_copies})
      std::erase_if(*tensors, [&](const NamedTensor& item) { return item.model == component.name; });
    set.clues.erase(component.name);
  }
}

void drop_pickled_components(TensorSet& set) {
  if (!set.safetensors_files.empty()) drop_components(set, std::mem_fn(&Component::is_pickled));
}

std::vector<std::string> models_in(const TensorSet& set) {
  std::vector<std::string> names(set.clues.count(""), kMainModel);
  for (const Component& component : set.components) names.push_back(component.name);
  return names;
}

TensorSet model_of(TensorSet set, const std::string& model) {
  if (model.empty() || set.components.empty()) return set;
  const std::string key = model == kMainModel ? "" : model;
  if (!set.clues.contains(key))
    fail_not_found("{} has no model '{}'; --model takes one of: {}", set.name, model,
                   printable(join(models_in(set), ", ")));
  const std::string prefix = key.empty() ? "" : key + ":";
  for (auto* tensors : {&set.tensors, &set.stray_copies}) {
    std::erase_if(*tensors, [&](const NamedTensor& item) { return item.model != key; });
    for (NamedTensor& item : *tensors) {
      if (item.implied) set.metadata[item.bare_name()] = set.metadata.at(item.name).substr(prefix.size());
      item.name = item.bare_name();
      item.model.clear();
    }
  }
  set.clues = {{"", set.clues.at(key)}};
  set.components.clear();
  set.chosen_model = model;
  return set;
}

}  // namespace pt2kit
