#include <fcntl.h>
#include <unistd.h>

#include "formats/store/store.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

class FolderStore final : public Store {
 public:
  using Store::Store;

  Bytes open(const std::string& key, uint64_t /*most_bytes*/) const override {
    const std::optional<File> file = open_if_present(key);
    return file ? bytes_on_demand(name_of(key), file->status()) : nullptr;
  }

  std::optional<std::string> read(const std::string& key, uint64_t most_bytes) const override {
    std::optional<File> file = open_if_present(key);
    return file ? std::optional(file_bytes(std::move(*file))->read_all(most_bytes)) : std::nullopt;
  }

  std::optional<std::vector<Item>> list(const std::string& folder) const override {
    std::vector<Item> items;
    for (const Path& path : is_present(name_of(folder)) ? list_folder(name_of(folder)) : std::vector<Path>()) {
      struct stat status{};
      if (stat(path.c_str(), &status) != 0 || OutputFile::is_temporary(path)) continue;
      items.push_back(
          {path.filename().string() + (S_ISDIR(status.st_mode) ? "/" : ""), static_cast<uint64_t>(status.st_size)});
    }
    return items;
  }

  void check_writable() const override {}

  std::unique_ptr<OutputFile> begin(const std::string& key) override {
    make_folder(parent_folder(name_of(key)));
    return std::make_unique<OutputFile>(name_of(key), OutputFile::Links::replace);
  }

  void finish(const std::string& /*key*/, OutputFile& file) override { file.publish(); }

  void put(const std::string& key, std::string_view content) override { filled(key, content)->publish_unsynced(); }

  void put_durably(const std::string& key, std::string_view content) override { filled(key, content)->publish(); }

  // Over NFS, a link that is sent twice finds its own first attempt.
  bool create(const std::string& key, std::string_view content) override {
    std::optional<Error> failure;
    try {
      if (filled(key, content)->publish_if_absent()) return true;
    } catch (const Error& error) {
      failure = error;
    }
    if (const std::optional<std::string> found = read(key, UINT32_MAX)) return found == content;
    if (failure) throw Error(*failure);
    fail_io("{} is taken and cannot be read, so whether it was written is not known", name_of(key));
  }

  bool remove(const std::string& key) override {
    if (unlink(name_of(key).c_str()) != 0 && errno != ENOENT) fail_errno("remove", name_of(key));
    return true;
  }

  void abandon(const std::vector<std::string>& keys) noexcept override {
    try {
      for (const std::string& key : keys) remove(key);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a prune removes them.
    }
  }

  void discard_unfinished(const std::string& folder, Time before) override {
    for (const Path& path : is_present(name_of(folder)) ? list_folder(name_of(folder)) : std::vector<Path>()) {
      struct stat status{};
      if (OutputFile::is_temporary(path) && stat(path.c_str(), &status) == 0 && status.st_mtime < before / 1000)
        unlink(path.c_str());
    }
  }

 private:
  std::optional<File> open_if_present(const std::string& key) const {
    const std::string path = name_of(key);
    if (access(path.c_str(), F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR || errno == ENAMETOOLONG))
      return std::nullopt;
    return File::open(path, O_RDONLY);
  }

  std::unique_ptr<OutputFile> filled(const std::string& key, std::string_view content) {
    std::unique_ptr<OutputFile> file = begin(key);
    file->write(0, as_bytes(content));
    return file;
  }

  static void make_folder(const Path& folder) {
    if (is_folder(folder)) return;
    make_folder(parent_folder(folder));
    const int failure = mkdir(folder.c_str(), 0777) == 0 ? 0 : errno;
    if (!is_folder(folder)) fail_errno("create the folder", folder.string(), failure);
    sync_parent_folder(folder);
  }
};

}  // namespace

StoreAddress address_in_folder(const Path& folder) {
  const std::string& text = folder.native();
  if (text.empty()) fail_usage("the channel's path is empty");
  if (const std::string first = text.substr(0, text.find('/'));
      first != text && is_word_of("s3: hf: http: https: ~", first) && !is_present(first))
    fail_not_found("there is no folder named {}; {}", first,
                   first == "~" ? "only a shell reads that as your home"
                                : "a URL has two slashes, of which a pathlib.Path drops one");
  return {std::make_shared<FolderStore>(text.substr(0, std::max<size_t>(text.find_last_not_of('/') + 1, 1))), {}};
}

}  // namespace pt2kit
