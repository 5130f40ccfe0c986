#include "formats/pt2/archive_builder.h"

#include "formats/support/fail.h"
#include "formats/torch/subclass.h"

namespace pt2kit {

size_t ArchiveBuilder::add_storage(Storage storage) {
  storage.is_xl = container().entries[storage.entry].name.starts_with(kXlFolder);
  const auto [found, is_new] =
      known_.emplace(std::tuple(storage.entry, storage.offset, storage.bytes->size()), archive_.storages.size());
  if (is_new) archive_.storages.push_back(std::move(storage));
  return found->second;
}

size_t ArchiveBuilder::storage_of_entry(size_t entry) {
  return add_storage(
      {.bytes = container().entries[entry].bytes, .extent = Storage::Extent::whole_entry, .entry = entry});
}

size_t ArchiveBuilder::storage_of_part(size_t entry, uint64_t offset, const Bytes& bytes) {
  return add_storage({.bytes = bytes, .extent = Storage::Extent::part_of_entry, .entry = entry, .offset = offset});
}

size_t ArchiveBuilder::storage_of_nested(size_t entry, const TorchFile& torch, const PickledTensor& tensor) {
  const Entry& nested = torch.storage_of(tensor);
  if (torch.other_entries.empty() || nested.compressed)
    fail_invalid("{} is not a stored zip, as torch.save writes them", torch.file->name());
  return add_storage({.bytes = nested.bytes,
                      .extent = Storage::Extent::part_of_entry,
                      .entry = entry,
                      .offset = data_offset(*torch.file, nested),
                      .nested = nested});
}

void ArchiveBuilder::add_view(Weight& weight, StorageView view) {
  try {
    view.layout.check_fits(size_of(view.dtype), archive_.storages[view.storage].bytes->size());
    weight.views.push_back(std::move(view));
  } catch (const Error& error) {
    reject(weight, fmt::format("{} {}", name_of(view.dtype), error.what()));
  }
}

bool ArchiveBuilder::add_parts(Model& model, const Weight& whole, size_t entry, const TorchFile& torch,
                               const PickleValue& value) {
  const std::optional<TorchaoTensor> tensor = as_torchao_tensor(value);
  if (!tensor) return false;
  for (const auto& [attribute, part] : tensor->parts) {
    Weight weight{.name = torchao_part_name(whole.name, attribute),
                  .listed_as = whole.listed_as,
                  .meta = part.meta,
                  .path_name = whole.path_name,
                  .wrapper = whole.name};
    add_view(weight, {storage_of_nested(entry, torch, part), part.meta.dtype, part.meta.layout});
    model.weights.push_back(std::move(weight));
  }
  model.clues.subclasses[whole.name] = tensor->description;
  return true;
}

void ArchiveBuilder::reject(Weight& weight, std::string_view fault) {
  if (options_.faults == nullptr) fail_damaged("{}: {}: {}", container().name, printable(weight.name), fault);
  options_.faults->push_back(fmt::format("{}: {}", weight.name, fault));
  weight.meta.opaque = "damaged";
  weight.views.clear();
}

}  // namespace pt2kit
