#include "formats/store/store_tree.h"

#include "formats/store/remote_store.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

class StoreTree final : public FileTree {
 public:
  StoreTree(StoreAddress address, std::vector<std::string> usual_files, std::shared_ptr<Transfers> transfers)
      : address_(std::move(address)), usual_files_(std::move(usual_files)), transfers_(std::move(transfers)) {}

  Kind kind_of(const std::string& name) override {
    const size_t slash = name.rfind('/');
    const std::string folder = slash == std::string::npos ? "" : name.substr(0, slash);
    // Some servers ignore what follows a file's name.
    if (const auto file = files_.find(folder);
        !name.empty() && file != files_.end() && file->second && file->second->size() > 0)
      return Kind::absent;
    if (const auto parent = listings_.find(folder); !name.empty() && parent != listings_.end()) {
      if (const auto& listing = parent->second) {
        const auto item = listing->find(name.substr(slash + 1));
        return item == listing->end() ? Kind::absent : item->second;
      }
    }
    // Azure shows a folder as an empty object.
    const Bytes file = find(name);
    if ((!file || file->size() == 0) && !list(name).empty()) return Kind::folder;
    return file ? Kind::file : Kind::absent;
  }

  Bytes open(const std::string& name) override {
    Bytes bytes = find(name);
    if (!bytes)
      fail_not_found("cannot open {}: there is no such file{}", address_.store->name_of(name), address_.store->doubt());
    return bytes;
  }

  std::vector<std::string> list(const std::string& folder) override {
    if (!listings_.contains(folder)) listings_[folder] = read_listing(folder);
    const Listing& listing = listings_.at(folder);
    if (!listing) return may_be_folder(folder) ? guess_listing(folder) : std::vector<std::string>();
    std::vector<std::string> names;
    for (const auto& [name, kind] : *listing) names.push_back(name);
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
      if (name.empty() || name == "." || name == "..") continue;
      const auto [known, is_new] = listing.emplace(name, name == item.name ? Kind::file : Kind::folder);
      if (!is_new) known->second = Kind::folder;
    }
    return listing;
  }

  bool may_be_folder(const std::string& name) {
    return name == address_.key ||
           (name.starts_with(address_.key) && name.find('.', address_.key.size()) == std::string::npos &&
            (find(key_below(address_.key, "model_index.json")) || find(key_below(address_.key, "modules.json"))));
  }

  std::vector<std::string> guess_listing(const std::string& folder) {
    std::vector<std::string> keys;
    for (const std::string& name : usual_files_) {
      if (!files_.contains(key_below(folder, name))) keys.push_back(key_below(folder, name));
    }
    std::vector<Bytes> found(keys.size());
    transfers_->for_each(keys.size(), address_.store->calls_at_once(), [&](size_t i) { found[i] = fetch(keys[i]); });
    for (size_t i = 0; i < keys.size(); ++i) files_[keys[i]] = found[i];
    const std::string prefix = folder.empty() ? "" : folder + "/";
    std::set<std::string> names;
    for (const auto& [key, file] : files_) {
      if (file && key.size() > prefix.size() && key.starts_with(prefix))
        names.insert(key.substr(prefix.size(), key.find('/', prefix.size()) - prefix.size()));
    }
    return {names.begin(), names.end()};
  }

  Bytes fetch(const std::string& name) const {
    const Bytes bytes = address_.store->open(name, UINT64_MAX);
    return !bytes || bytes->extent() ? bytes : transfers_->cached(bytes, RemoteStore::kPageBytes, true);
  }

  Bytes find(const std::string& name) {
    const auto known = files_.find(name);
    return known != files_.end() ? known->second : files_[name] = fetch(name);
  }

  StoreAddress address_;
  std::vector<std::string> usual_files_;
  std::shared_ptr<Transfers> transfers_;
  std::map<std::string, Bytes> files_;
  std::map<std::string, Listing> listings_;
};

}  // namespace

std::shared_ptr<FileTree> tree_around(const StoreAddress& address, std::vector<std::string> usual_files,
                                      std::shared_ptr<Transfers> transfers) {
  return std::make_shared<StoreTree>(address, std::move(usual_files), std::move(transfers));
}

}  // namespace pt2kit
