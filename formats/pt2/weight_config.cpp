#include "formats/pt2/weight_config.h"

#include <unordered_set>

#include <utility>
#include "formats/checkpoint/safetensors.h"
#include "formats/io/json_stream.h"
#include "formats/io/sniff.h"
#include "formats/pt2/archive_builder.h"
#include "formats/support/limits.h"
#include "formats/torch/records.h"

namespace pt2kit {
namespace {

constexpr int64_t kXlFormatVersion = 1;

Json read_config(const Entry& entry) { return parse_json(entry.read(limits::kJsonBytes), entry.bytes->name()); }

/// Reads a config's records in one pass. Most tensors of a model repeat another's `tensor_meta`, which is parsed once.
class RecordReader {
 public:
  std::vector<Weight> read(const Entry& entry) {
    JsonStream::read(*entry.bytes, entry.crc, [&](JsonStream& json) {
      json.fields({"config"}, {}, [&](std::string_view /*key*/) {
        json.members([&](std::string_view name) {
          check_tensor_count(weights_.size() + 1);
          Weight& weight = weights_.emplace_back();
          weight.name = name;
          reading_json(printable(weight.name), [&] { read_record(json, weight); });
        });
      });
      std::unordered_set<std::string_view> names(weights_.size());
      for (const Weight& weight : weights_) {
        if (!names.insert(weight.name).second) JsonStream::fail_repeated_key(weight.name);
      }
    });
    return std::move(weights_);
  }

 private:
  void read_record(JsonStream& json, Weight& weight) {
    json.fields({"path_name", "is_param", "use_pickle", "tensor_meta"}, {}, [&](std::string_view key) {
      if (key == "path_name") weight.path_name = json.text();
      if (key == "is_param" && json.boolean()) weight.listed_as = WeightKind::parameter;
      if (key == "use_pickle" && json.boolean() && weight.is_tensor()) weight.content = Weight::Content::subclass;
      if (key != "tensor_meta") return;
      const std::string_view text = json.raw();
      if (text == "null") weight.content = Weight::Content::object;
      if (weight.is_tensor()) weight.meta = meta_of(text);
    });
    if (weight.content != Weight::Content::values)
      weight.meta.opaque = weight.is_tensor() ? "a tensor subclass" : "a custom object";
    if (!weight.is_tensor()) weight.meta.unknown_dtype = "object";
    weight.meta.layout.count();
    if (weight.meta.opaque.empty()) weight.meta.layout.extent();
  }

  const TensorMeta& meta_of(std::string_view text) {
    const auto known = metas_.find(text);
    if (known != metas_.end()) return known->second;
    return metas_[std::string(text)] = read_tensor_meta(parse_json(text, "tensor_meta"));
  }

  std::vector<Weight> weights_;
  std::map<std::string, TensorMeta, std::less<>> metas_;
};

Json weight_record(const Weight& weight) {
  return {{"path_name", weight.path_name},
          {"is_param", weight.listed_as == WeightKind::parameter},
          {"use_pickle", false},
          {"tensor_meta", tensor_meta_record(weight.meta)}};
}

/// A subclass whose pickle cannot be read stays opaque, and can still be carried over.
bool take_apart(ArchiveBuilder& builder, Model& model, Weight& weight, size_t entry) {
  std::optional<TorchFile> torch;
  try {
    torch = read_torch_file(builder.container().entries[entry].bytes, builder.audit());
    if (const auto tensor = as_tensor(*torch->pickle.root);
        tensor && tensor->meta.opaque.find("torchao") != std::string::npos)
      weight.meta.opaque = tensor->meta.opaque;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::invalid && error.kind() != ErrorKind::damaged) throw;
    return false;
  }
  return builder.add_parts(model, weight, entry, *torch, *torch->pickle.root);
}

/// Gives the model's placeholders views from our xl config.
void read_xl_config(ArchiveBuilder& builder, Model& model, std::set<size_t>& used_entries) {
  const auto index = builder.container().find(xl_config_entry(model.name));
  if (!index) return;
  const Entry& entry = builder.container().entries[*index];
  // PyTorch reserves this name without a layout, so another tool may have put something else here.
  if (!looks_like_json(file_start(*entry.bytes))) return;
  const Json document = read_config(entry);
  if (!member_or_null(document, "config").is_object()) return;
  reading_json(entry.bytes->name(), [&] {
    if (document.contains("version") && integer_at(document, "version") != kXlFormatVersion)
      fail_invalid("xl layout version {} is not one that this pt2kit knows; upgrade pt2kit",
                   integer_at(document, "version"));
  });
  used_entries.insert(*index);
  model.has_xl_config = true;
  std::unordered_map<std::string_view, Weight*> placeholders;
  for (Weight& weight : model.weights) {
    if (weight.is_placeholder() && weight.meta.opaque.empty()) placeholders.emplace(weight.name, &weight);
  }
  for (const Weight& stored : RecordReader().read(entry)) {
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
      builder.add_view(weight, {builder.storage_of_entry(*storage), stored.meta.dtype, stored.meta.layout});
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
      if (!weight.is_placeholder() || !weight.meta.opaque.empty()) continue;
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
    if (!weight.views.empty()) {
      builder.reject(weight, fmt::format("it is among the xl weights twice, the second time in {}", set.name));
    } else if (item.tensor.shape != weight.meta.layout.shape) {
      builder.reject(weight, fmt::format("expected shape {}, but {} holds {}", shape_text(weight.meta.layout.shape),
                                         set.name, shape_text(item.tensor.shape)));
    } else {
      builder.add_view(weight, {builder.storage_of_part(entry, offset_of.at(piece.bytes.get()), piece.bytes),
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
    for (Weight& weight : RecordReader().read(config)) {
      if (constants) weight.listed_as = WeightKind::constant;
      const std::string path = entry_name_of(weight);
      const auto entry = container.find(path);
      if (!entry) {
        builder.reject(weight, fmt::format("its storage {} is missing", printable(path)));
      } else if (weight.content == Weight::Content::values) {
        if (weight.meta.layout.count() > 0 && container.entries[*entry].bytes->size() == 0) {
          weight.content = Weight::Content::placeholder;
        } else if (weight.meta.opaque.empty()) {
          builder.add_view(weight, {builder.storage_of_entry(*entry), weight.meta.dtype, weight.meta.layout});
        }
      }
      if (entry && weight.content == Weight::Content::subclass && take_apart(builder, model, weight, *entry)) continue;
      if (entry && !weight.meta.opaque.empty()) weight.raw = {container.entries[*entry].bytes};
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
  size_t position = 0;  // The weights are in the order of their records.
  std::string_view wrapper;
  for (const Weight& weight : model.weights) {
    if (weight.in_constants() != constants || weight.takers == Weight::Takers::code_only) continue;
    if (!weight.wrapper.empty()) {
      if (std::exchange(wrapper, weight.wrapper) != weight.wrapper) ++position;
      continue;
    }
    if (position >= kept) {
      add_member(document.at("config"), weight.name, weight_record(weight));
      changed = true;
      continue;
    }
    Json& record = (records.begin() + static_cast<ptrdiff_t>(position++))->second;
    if (!weight.is_tensor()) continue;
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
  if (records.empty()) return {};
  return dump_json({{"version", kXlFormatVersion}, {"config", std::move(records)}});
}

}  // namespace pt2kit
