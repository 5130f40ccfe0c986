#include "formats/store/store_tree.h"

#include "formats/store/remote_store.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr std::string_view kUsualFiles =
    "model.safetensors model.safetensors.index.json pytorch_model.bin pytorch_model.bin.index.json "
    "diffusion_pytorch_model.safetensors diffusion_pytorch_model.safetensors.index.json .metadata adapter_config.json "
    "adapter_model.safetensors adapter_model.bin "
    "config.json generation_config.json tokenizer.json tokenizer_config.json";

class StoreTree final : public FileTree {
 public:
  StoreTree(StoreAddress address, std::shared_ptr<Transfers> transfers)
      : address_(std::move(address)), transfers_(std::move(transfers)) {}

  Kind kind_of(const std::string& name) override {
    const size_t slash = name.rfind('/');
    const std::string folder = slash == std::string::npos ? "" : name.substr(0, slash);
    // Some servers ignore what follows a file's name.
    if (const auto file = files_.find(folder); !name.empty() && file != files_.end() && file->second)
      return Kind::absent;
    if (const auto parent = listings_.find(folder); !name.empty() && parent != listings_.end()) {
      if (const auto& listing = parent->second) {
        const auto item = listing->find(name.substr(slash + 1));
        return item == listing->end() ? Kind::absent : item->second;
      }
    }
    if (find(name)) return Kind::file;
    return list(name).empty() ? Kind::absent : Kind::folder;
  }

  Bytes open(const std::string& name) override {
    Bytes bytes = find(name);
    if (!bytes)
      fail_not_found("cannot open {}: there is no such file{}", address_.store->name_of(name), address_.store->doubt());
    return bytes;
  }

  std::vector<std::string> list(const std::string& folder) override {
    if (!listings_.contains(folder)) listings_[folder] = read_listing(folder);
    std::vector<std::string> names;
    if (const auto& listing = listings_.at(folder)) {
      for (const auto& [name, kind] : *listing) names.push_back(name);
    } else if (folder == address_.key) {
      for (const std::string_view name : split(kUsualFiles, ' ')) {
        if (find(key_below(folder, name))) names.emplace_back(name);
      }
    }
    return names;
  }

 private:
  using Listing = std::optional<std::map<std::string, Kind>>;

  Listing read_listing(const std::string& folder) const {
    const auto items = address_.store->list(folder);
    if (!items) return std::nullopt;
    std::map<std::string, Kind> listing;
    for (const Store::Item& item : *items) {
      const std::string name = item.name.substr(0, item.name.find('/'));
      if (!name.empty() && name != "." && name != "..")
        listing.emplace(name, name == item.name ? Kind::file : Kind::folder);
    }
    return listing;
  }

  Bytes find(const std::string& name) {
    if (const auto known = files_.find(name); known != files_.end()) return known->second;
    const Bytes bytes = address_.store->open(name, UINT64_MAX);
    return files_[name] = !bytes || bytes->extent() ? bytes : transfers_->cached(bytes, RemoteStore::kPageBytes);
  }

  StoreAddress address_;
  std::shared_ptr<Transfers> transfers_;
  std::map<std::string, Bytes> files_;
  std::map<std::string, Listing> listings_;
};

}  // namespace

std::shared_ptr<FileTree> tree_around(const StoreAddress& address, std::shared_ptr<Transfers> transfers) {
  return std::make_shared<StoreTree>(address, std::move(transfers));
}

}  // namespace pt2kit
