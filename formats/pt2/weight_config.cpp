#include "formats/pt2/weight_config.h"

#include "formats/checkpoint/safetensors.h"
#include "formats/io/sniff.h"
#include "formats/pt2/archive_builder.h"
#include "formats/support/limits.h"
#include "formats/torch/records.h"

namespace pt2kit {
namespace {

constexpr int64_t kXlFormatVersion = 1;

Json read_config(const Entry& entry) { return parse_json(entry.read(limits::kJsonBytes), entry.bytes->name()); }

Weight read_weight_record(const std::string& name, const Json& record) {
  Weight weight;
  weight.name = name;
  weight.path_name = to_text(record.at("path_name"));
  weight.is_param = record.at("is_param").get<bool>();
  weight.is_pickled = record.at("use_pickle").get<bool>();
  weight.is_tensor = !record.at("tensor_meta").is_null();
  if (weight.is_tensor) weight.meta = read_tensor_meta(record.at("tensor_meta"));
  if (weight.is_pickled || !weight.is_tensor)
    weight.meta.opaque = weight.is_tensor ? "a tensor subclass" : "a custom object";
  if (!weight.is_tensor) weight.meta.unknown_dtype = "object";
  weight.meta.layout.count();
  if (weight.meta.opaque.empty()) weight.meta.layout.extent();
  return weight;
}

std::vector<Weight> read_weight_records(const Json& document, std::string_view file) {
  return reading_json(file, [&] {
    check_tensor_count(to_object(document.at("config")).size());
    std::vector<Weight> weights;
    for (const auto& member : to_object(document.at("config"))) {
      weights.push_back(
          reading_json(printable(member.first), [&] { return read_weight_record(member.first, member.second); }));
    }
    return weights;
  });
}

Json weight_record(const Weight& weight) {
  return {{"path_name", weight.path_name},
          {"is_param", weight.is_param},
          {"use_pickle", false},
          {"tensor_meta", tensor_meta_record(weight.meta)}};
}

/// Gives the model's placeholders homes from our xl config.
void read_xl_config(ArchiveBuilder& builder, Model& model, std::set<size_t>& used_entries) {
  const auto index = builder.container().find(xl_config_entry(model.name));
  if (!index) return;
  const Entry& entry = builder.container().entries[*index];
  // PyTorch reserves this name without a layout, so another tool may have put something else here.
  if (!looks_like_json(file_start(*entry.bytes))) return;
  const Json document = read_config(entry);
  if (!member_or_null(document, "config").is_object()) return;
  if (const Json& version = member_or_null(document, "version"); !version.is_null() && version != kXlFormatVersion) {
    fail_invalid("{}: xl layout version {} is not one that this pt2kit knows; upgrade pt2kit", entry.bytes->name(),
                 dump_json(version));
  }
  used_entries.insert(*index);
  model.has_xl_config = true;
  std::unordered_map<std::string_view, Weight*> placeholders;
  for (Weight& weight : model.weights) {
    if (weight.placeholder && weight.meta.opaque.empty()) placeholders.emplace(weight.name, &weight);
  }
  for (const Weight& stored : read_weight_records(document, entry.bytes->name())) {
    const std::string path = std::string(kXlFolder) + stored.path_name;
    const auto storage = builder.container().find(path);
    if (storage) used_entries.insert(*storage);
    const auto found = placeholders.find(stored.name);
    if (found == placeholders.end()) {
      model.unmatched_xl.push_back(stored.name);
      continue;
    }
    Weight& weight = *found->second;
    if (!storage) {
      builder.reject(weight, fmt::format("its xl storage {} is missing", printable(path)));
    } else if (stored.meta.layout.shape != weight.meta.layout.shape || !stored.meta.opaque.empty()) {
      builder.reject(weight, fmt::format("expected {} {}, but its xl weight is {} {}", weight.meta.dtype_name(),
                                         shape_text(weight.meta.layout.shape), stored.meta.dtype_name(),
                                         shape_text(stored.meta.layout.shape)));
    } else {
      builder.add_home(weight, {builder.storage_of_entry(*storage), stored.meta.dtype, stored.meta.layout});
    }
  }
}

void read_xl_safetensors(ArchiveBuilder& builder, size_t entry, std::vector<Model>& models) {
  std::vector<uint64_t> offsets;
  TensorSet set = read_safetensors(builder.container().entries[entry].bytes, &offsets);
  std::unordered_map<const ByteSource*, uint64_t> offset_of;
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (set.tensors[i].unreadable.empty()) offset_of.emplace(set.tensors[i].tensor.pieces[0].bytes.get(), offsets[i]);
  }
  add_tied_names(set);
  std::unordered_multimap<std::string, Weight*> placeholders;
  for (Model& model : models) {
    for (Weight& weight : model.weights) {
      if (!weight.placeholder || !weight.meta.opaque.empty()) continue;
      placeholders.emplace(weight.name, &weight);
      placeholders.emplace(model.name + ":" + weight.name, &weight);
    }
  }
  for (const NamedTensor& item : set.tensors) {
    if (placeholders.count(item.name) != 1 || !item.unreadable.empty()) {
      if (!item.implied) models.front().unmatched_xl.push_back(item.name);
      continue;
    }
    Weight& weight = *placeholders.find(item.name)->second;
    const Piece& piece = item.tensor.pieces[0];
    if (!weight.homes.empty()) {
      builder.reject(weight, fmt::format("it is among the xl weights twice, the second time in {}", set.name));
    } else if (item.tensor.shape != weight.meta.layout.shape) {
      builder.reject(weight, fmt::format("expected shape {}, but {} holds {}", shape_text(weight.meta.layout.shape),
                                         set.name, shape_text(item.tensor.shape)));
    } else {
      builder.add_home(weight, {builder.storage_of_part(entry, offset_of.at(piece.bytes.get()), piece.bytes),
                                item.tensor.dtype, piece.layout});
    }
  }
}

}  // namespace

std::string_view storage_folder(bool constants) { return constants ? kConstantsFolder : kWeightsFolder; }

std::string config_entry(const std::string& model_name, bool constants) {
  return fmt::format("{}{}_{}_config.json", storage_folder(constants), model_name, constants ? "constants" : "weights");
}

std::string xl_config_entry(const std::string& model_name) {
  return fmt::format("{}{}_param_config", kXlFolder, model_name);
}

void read_raw_weights(ArchiveBuilder& builder, Model& model) {
  const Container& container = builder.container();
  for (const bool constants : {false, true}) {
    const Entry& config = container.require(config_entry(model.name, constants));
    for (Weight& weight : read_weight_records(read_config(config), config.bytes->name())) {
      weight.in_constants = constants;
      const std::string path = weight.entry_name();
      const auto entry = container.find(path);
      if (!entry) {
        builder.reject(weight, fmt::format("its storage {} is missing", printable(path)));
      } else if (!weight.is_pickled) {
        weight.placeholder = weight.meta.layout.count() > 0 && container.entries[*entry].bytes->size() == 0;
        if (!weight.placeholder && weight.meta.opaque.empty()) {
          builder.add_home(weight, {builder.storage_of_entry(*entry), weight.meta.dtype, weight.meta.layout});
        }
      }
      model.weights.push_back(std::move(weight));
    }
  }
}

void read_xl_weights(ArchiveBuilder& builder, std::vector<Model>& models) {
  std::set<size_t> used_entries;
  for (Model& model : models) read_xl_config(builder, model, used_entries);
  const std::vector<Entry>& entries = builder.container().entries;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (entries[i].name.starts_with(kXlFolder) && !used_entries.contains(i) &&
        looks_like_safetensors(file_start(*entries[i].bytes))) {
      read_xl_safetensors(builder, i, models);
    }
  }
}

std::string config_text(const Container& container, const Model& model, bool constants) {
  const auto present = container.find(config_entry(model.name, constants));
  const std::string original = present ? container.entries[*present].read(limits::kJsonBytes) : R"({"config": {}})";
  Json document = parse_json(original, container.name);
  auto& records = document.at("config").get_ref<Json::object_t&>();
  const size_t kept = records.size();
  bool changed = false;
  size_t position = 0;  // Weights are in the order of their records.
  for (const Weight& weight : model.weights) {
    if (weight.in_constants != constants || weight.only_in_code) continue;
    if (position >= kept) {
      add_member(document.at("config"), weight.name, weight_record(weight));
      changed = true;
      continue;
    }
    Json& record = (records.begin() + static_cast<ptrdiff_t>(position++))->second;
    if (!weight.is_tensor) continue;
    const Json before = record;
    record["path_name"] = weight.path_name;
    write_device(record["tensor_meta"]["device"], weight.meta.device);
    record["tensor_meta"]["storage_offset"] = {{"as_int", weight.meta.layout.offset}};
    changed |= record != before;
  }
  return changed ? dump_json(document) : original;
}

std::string xl_config_text(const Container& container, const Model& model, const std::vector<Weight>& stored) {
  Json records = Json::object();
  std::set<std::string> unmatched(model.unmatched_xl.begin(), model.unmatched_xl.end());
  for (const Weight& weight : stored) {
    unmatched.erase(weight.name);
    add_member(records, weight.name, weight_record(weight));
  }
  if (model.has_xl_config) {
    const Json present = read_config(container.require(xl_config_entry(model.name)));
    for (const auto& [name, record] : to_object(present.at("config"))) {
      if (unmatched.contains(name)) add_member(records, name, record);
    }
  }
  return records.empty() ? "" : dump_json({{"version", kXlFormatVersion}, {"config", std::move(records)}});
}

}  // namespace pt2kit
