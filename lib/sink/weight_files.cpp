#include "lib/sink/weight_files.h"

#include "formats/checkpoint/safetensors.h"
#include "formats/pt2/weight_config.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

class WeightFiles {
 public:
  WeightFiles(const Container& container, Target& result, PendingArchive& pending)
      : result_(result), container_(container), pending_(pending) {}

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
        pending_.put(config_entry(model.name, constants), config_text(container_, model, constants));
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
    for (const std::string& entry : model.legacy_entries) pending_.remove(entry);
    report.notes.push_back(
        fmt::format("{}: rewritten in the current layout, which needs PyTorch 2.9 or later", model.name));
    if (!pending_.top.empty()) return;
    pending_.top = "archive";
    pending_.rename(model.graph_entry, fmt::format("{}{}.json", kModelsFolder, model.name));
    pending_.rename(model.inputs_entry, fmt::format("{}{}.pt", kSampleInputsFolder, model.name));
    for (const Entry& entry : container_.entries) {
      if (entry.name.starts_with("extra_files/"))
        pending_.rename(entry.name, "extra" + entry.name.substr(entry.name.find('/')));
    }
    pending_.remove("version");
    pending_.put("archive_format", "pt2");
    pending_.put("archive_version", "0");
    pending_.put(".data/version", "6\n");
    pending_.put("byteorder", "little");
  }

  bool keeps_entry(const Weight& weight) const {
    const auto entry = container_.find(entry_name_of(weight));
    if (!weight.meta.opaque.empty() || !weight.wrapper.empty() || weight.takers == Weight::Takers::code_only)
      return true;
    if (!entry || (weight.views.empty() && !weight.is_placeholder())) return false;
    if (weight.is_placeholder()) return container_.entries[*entry].bytes->size() == 0;
    const Storage& storage = result_.storages[weight.views[0].storage];
    return storage.extent != Storage::Extent::nowhere && storage.entry == *entry;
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
        if (!weight.path_name.empty() && !used.contains(entry_name_of(weight))) pending_.remove(entry_name_of(weight));
      }
    }
  }

  /// Values that stayed among the xl weights would fill a later placeholder of that name, however stale they were.
  void drop_spent_xl_weights() {
    std::set<size_t> used;
    for (const Model& model : result_.models) {
      for (const Weight& weight : model.weights) {
        if (weight.is_placeholder() && !weight.views.empty()) used.insert(weight.views[0].storage);
      }
    }
    std::map<size_t, std::set<uint64_t>> spent;  // The offsets of the spent tensors in each safetensors file.
    for (size_t index = 0; index < result_.storages.size(); ++index) {
      if (used.contains(index) || !result_.storages[index].is_xl) continue;
      const Storage& storage = result_.storages[index];
      if (storage.is_whole_entry()) {
        pending_.remove(container_.entries[storage.entry].name);
      } else {
        spent[storage.entry].insert(storage.offset);
      }
    }
    for (const auto& [index, offsets] : spent) {
      const Entry& entry = container_.entries[index];
      const std::vector<Bytes> parts = safetensors_without(entry.bytes, offsets);
      if (parts.size() == 1) {
        pending_.remove(entry.name);
      } else {
        pending_.put(entry.name, parts);
      }
    }
  }

  std::string unused_name(std::string_view folder, std::string_view prefix) {
    size_t& number = next_number_[folder];
    while (pending_.has(fmt::format("{}{}{}", folder, prefix, number))) ++number;
    return fmt::format("{}{}", prefix, number);
  }

  /// The name, within `folder`, of the entry for a storage. The entry is added if this is its first use there.
  std::string entry_for(std::string_view folder, std::string_view prefix, size_t storage) {
    std::string& name = entries_[{folder, storage}];
    if (name.empty()) {
      name = unused_name(folder, prefix);
      pending_.put_storage(std::string(folder) + name, storage);
    }
    return name;
  }

  void give_entry(Weight& weight) {
    const std::string_view folder = storage_folder(weight.in_constants());
    const std::string_view prefix = weight.in_constants() ? "tensor_" : "weight_";
    if (weight.is_placeholder() || weight.views.empty()) {
      // The weight gets an empty entry of its own, because PyTorch gives all users of an entry the first user's dtype.
      weight.path_name = unused_name(folder, prefix);
      pending_.put(entry_name_of(weight), "");
    } else {
      weight.path_name = entry_for(folder, prefix, weight.views[0].storage);
    }
  }

  void write_xl_config(const Model& model) {
    std::vector<Weight> stored;
    for (const Weight& weight : model.weights) {
      if (!weight.is_placeholder() || weight.views.empty()) continue;
      const StorageView& view = weight.views[0];
      const bool is_there = result_.storages[view.storage].is_xl;
      if (is_there && !result_.storages[view.storage].is_whole_entry())
        continue;  // A safetensors file describes itself.
      Weight& record = stored.emplace_back(weight);
      record.meta = {.dtype = view.dtype,
                     .layout = view.layout,
                     .device = weight.expected_device,
                     .requires_grad = weight.meta.requires_grad};
      record.path_name = is_there
                             ? container_.entries[result_.storages[view.storage].entry].name.substr(kXlFolder.size())
                             : entry_for(kXlFolder, "storage_", view.storage);
    }
    const std::string entry = xl_config_entry(model.name);
    if (!model.has_xl_config && stored.empty()) return;
    if (!model.has_xl_config && container_.find(entry)) {
      refuse("{}: {} is in another tool's layout, and would be overwritten; use --to FILE.safetensors", result_.name,
             entry);
    }
    std::string text = xl_config_text(container_, model, stored);
    if (text.empty()) return pending_.remove(entry);
    pending_.put(entry, std::move(text));
  }

  Target& result_;
  const Container& container_;
  PendingArchive& pending_;
  std::map<std::pair<std::string_view, size_t>, std::string> entries_;
  std::map<std::string_view, size_t> next_number_;
};

}  // namespace

void lay_out_weight_files(const Container& container, Plan& plan, PendingArchive& pending) {
  if (!plan.restructured.empty())
    WeightFiles(container, plan.reshape(), pending).lay_out(plan.restructured, plan.report);
}

}  // namespace pt2kit
