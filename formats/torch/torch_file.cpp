#include "formats/torch/torch_file.h"

#include <algorithm>

#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/zip/zip_writer.h"

namespace pt2kit {
namespace {

const Entry* find_pickle_entry(const ZipIndex& zip) {
  const auto found = std::ranges::find_if(zip.entries, [](const Entry& entry) {
    return entry.name.ends_with("/data.pkl") && std::ranges::count(entry.name, '/') == 1;
  });
  return found == zip.entries.end() ? nullptr : &*found;
}

std::map<std::string, const PickleValue*> storage_ids(const Pickle& pickle) {
  std::map<std::string, const PickleValue*> ids;
  walk_pickle(pickle, [&](const PickleValue& value, const std::string& /*path*/) {
    if (value.kind != PickleValue::Kind::persistent) return true;
    const PickleValue& id = *value.items[0];
    if (id.items.size() >= 5 && id.items[0]->text == "storage") ids.emplace(id.items[2]->as_text(), &id);
    return false;
  });
  return ids;
}

/// The old format is three pickles of magic, version and system, the content, a pickled list of keys, and then each
/// storage after its length.
TorchFile read_torch_stream(const Bytes& file) {
  constexpr uint64_t kLongestPickles = uint64_t{32} << 20;
  const std::string start = file->read_string(0, std::min(file->size(), kLongestPickles));
  std::string_view rest = start;
  for (int header = 0; header < 3; ++header) read_pickle(rest);
  TorchFile torch{file, read_pickle(rest), {}, {}};
  const Pickle keys = read_pickle(rest);
  const auto ids = storage_ids(torch.pickle);
  uint64_t offset = start.size() - rest.size();
  for (const PickleValue* key : keys.root->as_sequence()) {
    const auto id = ids.find(key->as_text());
    if (id == ids.end()) fail_invalid("it lists the storage {}, which nothing uses", printable(key->text));
    const auto count = load<uint64_t>(file->read_string(offset, sizeof(uint64_t)).data());
    const uint64_t size = checked_multiply(count, storage_element_bytes(*id->second));
    torch.storages[key->text] = {key->text, slice(file, offset + sizeof(uint64_t), size)};
    offset += sizeof(uint64_t) + size;
  }
  return torch;
}

}  // namespace

const Entry& TorchFile::storage_of(const PickledTensor& tensor) const {
  const auto found = storages.find(tensor.storage_key());
  if (found == storages.end())
    fail_damaged("{} lacks the storage data/{}", file->name(), printable(tensor.storage_key()));
  return found->second;
}

Tensor TorchFile::values_of(const PickledTensor& tensor) const {
  const Bytes& bytes = storage_of(tensor).bytes;
  return in_context(bytes->name(), [&] { return Tensor::view(tensor.meta.dtype, bytes, tensor.meta.layout); });
}

bool is_torch_stream(std::string_view start) {
  return start.starts_with('\x80') &&
         start.substr(0, 32).find("\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") != std::string_view::npos;
}

TorchFile read_torch_file(const Bytes& file, CrcAudit* audit) {
  const std::string start = file->read_string(0, std::min<uint64_t>(file->size(), 32));
  if (looks_like_zip(start)) return read_torch_file(read_zip(file, audit));
  if (!is_torch_stream(start)) fail_invalid("{} is not a file that torch.save wrote", file->name());
  return in_context(file->name(), [&] { return read_torch_stream(file); });
}

TorchFile read_torch_file(const ZipIndex& zip) {
  const Entry* pickle_entry = find_pickle_entry(zip);
  if (pickle_entry == nullptr)
    fail_invalid("{} is not a file that torch.save wrote: it has no data.pkl", zip.file->name());
  const std::string top = pickle_entry->name.substr(0, pickle_entry->name.find('/') + 1);
  const std::string text = pickle_entry->read(limits::kPickleBytes);
  std::string_view rest = text;
  TorchFile torch{zip.file, in_context(zip.file->name(), [&] { return read_pickle(rest); }), {}, {}};
  for (Entry entry : zip.entries) {
    if (entry.name == pickle_entry->name || !entry.name.starts_with(top) || entry.name.ends_with('/')) continue;
    entry.name.erase(0, top.size());
    if (entry.name == "byteorder" && entry.read(limits::kNameBytes) != "little")
      fail_invalid("{} was saved on a big-endian machine", zip.file->name());
    if (entry.name.starts_with("data/")) {
      torch.storages[entry.name.substr(entry.name.find('/') + 1)] = entry;
    } else {
      torch.other_entries.push_back(std::move(entry));
    }
  }
  return torch;
}

std::string write_torch_file(const TorchFile& torch) {
  std::vector<std::pair<std::string, std::string>> files{{"archive/data.pkl", write_pickle(torch.pickle)}};
  for (const auto& [key, id] : storage_ids(torch.pickle)) {
    const auto storage = torch.storages.find(key);
    if (storage == torch.storages.end())
      fail_damaged("{} lacks the storage data/{}", torch.file->name(), printable(key));
    files.emplace_back("archive/data/" + key, storage->second.read(limits::kJsonBytes));
  }
  for (const Entry& entry : torch.other_entries) {
    // The entry .format_version promises that offsets can be computed from PyTorch's own framing, which pt2kit does not
    // use.
    if (entry.name != ".format_version") files.emplace_back("archive/" + entry.name, entry.read(limits::kJsonBytes));
  }
  if (torch.other_entries.empty()) files.emplace_back("archive/version", "3\n");
  return build_zip(files);
}

}  // namespace pt2kit
