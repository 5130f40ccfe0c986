#include "formats/io/input_files.h"
#include <fcntl.h>
#include <algorithm>
#include "formats/support/fail.h"

namespace pt2kit {

void InputFiles::mount(const Path& root, std::shared_ptr<FileTree> tree) {
  mounts_.emplace_back(root.native(), std::move(tree));
}

std::pair<FileTree*, std::string> InputFiles::mount_of(const Path& path) const {
  const std::string& text = path.native();
  for (auto mount = mounts_.rbegin(); mount != mounts_.rend(); ++mount) {
    const auto& [root, tree] = *mount;
    if (text == root || text.starts_with(root + "/"))
      return {tree.get(), text.substr(std::min(root.size() + 1, text.size()))};
  }
  return {};
}

bool InputFiles::is_present(const Path& path) const {
  const auto [tree, name] = mount_of(path);
  return tree != nullptr ? tree->kind_of(name) != FileTree::Kind::absent : pt2kit::is_present(path);
}

bool InputFiles::is_folder(const Path& path) const {
  const auto [tree, name] = mount_of(path);
  return tree != nullptr ? tree->kind_of(name) == FileTree::Kind::folder : pt2kit::is_folder(path);
}

std::vector<Path> InputFiles::list(const Path& folder) const {
  const auto [tree, name] = mount_of(folder);
  if (tree == nullptr) return list_folder(folder);
  std::vector<Path> paths;
  for (const std::string& item : tree->list(name)) paths.push_back(folder / item);
  std::ranges::sort(paths);
  return paths;
}

Bytes InputFiles::peek(const Path& path) const {
  const auto [tree, name] = mount_of(path);
  return tree != nullptr ? tree->open(name) : open_bytes(path);
}

Bytes InputFiles::open(const Path& path) {
  if (!is_local(path)) return peek(*mounted_inputs_.insert(path).first);
  constexpr size_t kMostOpen = 64;
  if (inputs_.size() < kMostOpen) return take(File::open(path, O_RDONLY));
  const struct stat status = File::open(path, O_RDONLY).status();
  return remember(bytes_on_demand(path, status), status);
}

Bytes InputFiles::take(File file) {
  const struct stat status = file.status();
  return remember(file_bytes(std::move(file)), status);
}

Bytes InputFiles::remember(Bytes bytes, const struct stat& status) {
  by_identity_.emplace(std::pair(status.st_dev, status.st_ino), inputs_.size());
  inputs_.push_back({bytes, FileStamp(status)});
  return bytes;
}

void InputFiles::take_folder(const Path& folder) { folders_.push_back(folder); }

std::optional<std::string> InputFiles::find(const Path& path) const {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return std::nullopt;
  const auto found = by_identity_.find({status.st_dev, status.st_ino});
  return found == by_identity_.end() ? std::nullopt : std::optional(inputs_[found->second].bytes->name());
}

std::optional<Path> InputFiles::folder_around(const Path& path) const {
  std::error_code ignored;
  for (Path above = std::filesystem::weakly_canonical(std::filesystem::absolute(path, ignored), ignored);
       above.has_relative_path();) {
    above = above.parent_path();
    for (const Path& folder : folders_) {
      if (std::filesystem::equivalent(folder, above, ignored)) return folder;
    }
  }
  return std::nullopt;
}

std::vector<Path> InputFiles::paths() const {
  std::vector<Path> paths;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (by_identity_.at({inputs_[i].stamp.device, inputs_[i].stamp.inode}) == i)
      paths.emplace_back(inputs_[i].bytes->name());
  }
  paths.insert(paths.end(), mounted_inputs_.begin(), mounted_inputs_.end());
  return paths;
}

// A file that was renamed over is no fault: its descriptor gave the old bytes throughout, or a read has failed already.
void InputFiles::check_unchanged() const {
  for (const auto& [bytes, stamp] : inputs_) {
    struct stat now{};
    const auto extent = bytes->extent();
    if ((extent ? fstat(extent->descriptor, &now) : stat(bytes->name().c_str(), &now)) != 0) continue;
    if (now.st_ino == stamp.inode && FileStamp(now) != stamp)
      fail_conflict("{} changed while it was being read", bytes->name());
  }
}

}  // namespace pt2kit
