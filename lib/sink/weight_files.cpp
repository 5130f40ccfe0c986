#include "lib/sink/weight_files.h"

#include "formats/checkpoint/safetensors.h"
#include "formats/pt2/weight_config.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

class WeightFiles {
 public:
  WeightFiles(const Container& container, Target& result, ArchiveDraft& draft)
      : result_(result), container_(container), draft_(draft) {}

  void lay_out(const std::set<size_t>& models, ChangeReport& report) {
    for (const size_t index : models) {
      if (!result_.models[index].legacy_entries.empty()) modernize(result_.models[index], report);
    }
    drop_unused_entries();
    drop_spent_xl_weights();
    for (const size_t index : models) {
      Model& model = result_.models[index];
      if (!model.program) continue;
      for (Weight& weight : model.weights) {
        if (!keeps_entry(weight)) give_entry(weight);
      }
      for (const bool constants : {false, true})
        draft_.put(config_entry(model.name, constants), config_text(container_, model, constants));
      write_xl_config(model);
    }
  }

 private:
  void modernize(const Model& model, ChangeReport& report) {
    for (const Weight& weight : model.weights) {
      if (weight.meta.opaque.empty() && weight.wrapper.empty()) continue;
      refuse(
          "{}: {} is {}, which cannot be carried into the current layout; load and save the archive with PyTorch 2.9 "
          "or later first",
          result_.name, printable(weight.graph_name()),
          weight.wrapper.empty() ? weight.meta.opaque : "a tensor subclass");
    }
    for (const std::string& entry : model.legacy_entries) draft_.remove(entry);
    report.notes.push_back(
        fmt::format("{}: rewritten in the current layout, which needs PyTorch 2.9 or later", model.name));
    if (!draft_.top.empty()) return;
    draft_.top = "archive";
    draft_.rename(model.graph_entry, fmt::format("{}{}.json", kModelsFolder, model.name));
    draft_.rename(model.inputs_entry, fmt::format("{}{}.pt", kSampleInputsFolder, model.name));
    for (const Entry& entry : container_.entries) {
      if (entry.name.starts_with("extra_files/"))
        draft_.rename(entry.name, "extra" + entry.name.substr(entry.name.find('/')));
    }
    draft_.remove("version");
    draft_.put("archive_format", "pt2");
    draft_.put("archive_version", "0");
    draft_.put(".data/version", "6\n");
    draft_.put("byteorder", "little");
  }

  bool keeps_entry(const Weight& weight) const {
    const auto entry = container_.find(entry_name_of(weight));
    if (!weight.meta.opaque.empty() || !weight.wrapper.empty() || weight.takers == Weight::Takers::code_only)
      return true;
    if (!entry || (weight.homes.empty() && !weight.is_placeholder())) return false;
    if (weight.is_placeholder()) return container_.entries[*entry].bytes->size() == 0;
    const Storage& storage = result_.storages[weight.homes[0].storage];
    return storage.place != Storage::Place::nowhere && storage.entry == *entry;
  }

  /// Drops the raw storages that weights used and none uses now.
  void drop_unused_entries() {
    std::set<std::string> used;
    for (const Model& model : result_.models) {
      for (const Weight& weight : model.weights) {
        if (keeps_entry(weight)) used.insert(entry_name_of(weight));
      }
    }
    for (const Model& model : result_.models) {
      for (const Weight& weight : model.weights) {
        if (!weight.path_name.empty() && !used.contains(entry_name_of(weight))) draft_.remove(entry_name_of(weight));
      }
    }
  }

  /// Values that stayed among the xl weights would fill a later placeholder of that name, however stale they were.
  void drop_spent_xl_weights() {
    std::set<size_t> used;
    for (const Model& model : result_.models) {
      for (const Weight& weight : model.weights) {
        if (weight.is_placeholder() && !weight.homes.empty()) used.insert(weight.homes[0].storage);
      }
    }
    std::map<size_t, std::set<uint64_t>> spent;  // Offsets in each safetensors file.
    for (size_t index = 0; index < result_.storages.size(); ++index) {
      if (used.contains(index) || !result_.storages[index].is_xl) continue;
      const Storage& storage = result_.storages[index];
      if (storage.is_whole_entry()) {
        draft_.remove(container_.entries[storage.entry].name);
      } else {
        spent[storage.entry].insert(storage.offset);
      }
    }
    for (const auto& [index, offsets] : spent) {
      const Entry& entry = container_.entries[index];
      const std::vector<Bytes> parts = safetensors_without(entry.bytes, offsets);
      parts.size() == 1 ? draft_.remove(entry.name) : draft_.put(entry.name, parts);
    }
  }

  std::string unused_name(std::string_view folder, std::string_view prefix) {
    size_t& number = next_number_[folder];
    while (draft_.has(fmt::format("{}{}{}", folder, prefix, number))) ++number;
    return fmt::format("{}{}", prefix, number);
  }

  /// The name, within `folder`, of the entry for a storage. The entry is added if this is its first use there.
  std::string entry_for(std::string_view folder, std::string_view prefix, size_t storage) {
    std::string& name = entries_[{folder, storage}];
    if (name.empty()) {
      name = unused_name(folder, prefix);
      draft_.put_storage(std::string(folder) + name, storage);
    }
    return name;
  }

  void give_entry(Weight& weight) {
    const std::string_view folder = storage_folder(weight.in_constants());
    const std::string_view prefix = weight.in_constants() ? "tensor_" : "weight_";
    if (weight.is_placeholder() || weight.homes.empty()) {
      // An empty entry of its own, because PyTorch gives all users of an entry the first one's dtype.
      weight.path_name = unused_name(folder, prefix);
      draft_.put(entry_name_of(weight), "");
    } else {
      weight.path_name = entry_for(folder, prefix, weight.homes[0].storage);
    }
  }

  void write_xl_config(const Model& model) {
    std::vector<Weight> stored;
    for (const Weight& weight : model.weights) {
      if (!weight.is_placeholder() || weight.homes.empty()) continue;
      const Home& home = weight.homes[0];
      const bool is_there = result_.storages[home.storage].is_xl;
      if (is_there && !result_.storages[home.storage].is_whole_entry())
        continue;  // A safetensors file describes itself.
      Weight& record = stored.emplace_back(weight);
      record.meta = {.dtype = home.dtype,
                     .layout = home.layout,
                     .device = weight.expected_device,
                     .requires_grad = weight.meta.requires_grad};
      record.path_name = is_there
                             ? container_.entries[result_.storages[home.storage].entry].name.substr(kXlFolder.size())
                             : entry_for(kXlFolder, "storage_", home.storage);
    }
    const std::string entry = xl_config_entry(model.name);
    if (!model.has_xl_config && stored.empty()) return;
    if (!model.has_xl_config && container_.find(entry)) {
      refuse("{}: {} is in another tool's layout, and would be overwritten; use --to FILE.safetensors", result_.name,
             entry);
    }
    std::string text = xl_config_text(container_, model, stored);
    if (text.empty()) return draft_.remove(entry);
    draft_.put(entry, std::move(text));
  }

  Target& result_;
  const Container& container_;
  ArchiveDraft& draft_;
  std::map<std::pair<std::string_view, size_t>, std::string> entries_;
  std::map<std::string_view, size_t> next_number_;
};

}  // namespace

void lay_out_weight_files(const Container& container, Plan& plan, ArchiveDraft& draft) {
  if (!plan.restructured.empty()) WeightFiles(container, plan.reshape(), draft).lay_out(plan.restructured, plan.report);
}

}  // namespace pt2kit
