#include "lib/open/operation.h"

#include <set>

namespace pt2kit {

OutputFile& Operation::create(const Path& path) {
  if (const auto input = inputs_.find(path); input && path != replaced_target_)
    fail_usage("the output would replace {}, which it is made from; name another file", *input);
  if (const auto folder = inputs_.folder_around(path))
    fail_usage("the output would land inside the archive {}, which it is made from; name a file outside it",
               folder->string());
  warn_of_link(path);
  return outputs_.emplace_back(path);
}

void Operation::warn_of_link(const Path& path) {
  std::error_code error;
  if (!std::filesystem::is_symlink(path, error)) return;
  const Path real = std::filesystem::canonical(path, error);
  if (!error) warn(fmt::format("{} is a symbolic link, so the file that changes is {}", path.string(), real.string()));
}

void Operation::finish(std::vector<std::string>& warnings, const std::function<void()>& judge) {
  // A file that is being rewritten fails its CRCs too, and that would be the wrong cause to name.
  inputs_.check_unchanged();
  on_damage_ == OnDamage::warn ? audit_.finish_with_warnings(job_, warnings) : audit_.finish(job_);
  if (judge) judge();
  job_.check_cancelled();
  // A program that takes no lock, or a file system that has none.
  if (!replaced_target_.empty() && !inputs_.find(replaced_target_))
    fail_conflict("{} was replaced while it was being changed", replaced_target_.string());
  if (update_) update_();
  OutputFile::rename_together(outputs_);
  try_afterwards("the output is written, but may not survive a power cut", [&] { sync_folders(); });
  try_afterwards("", [&] { warnings.insert(warnings.begin(), warnings_.begin(), warnings_.end()); });
}

void Operation::sync_folders() const {
  std::set<Path> synced;
  for (const OutputFile& file : outputs_) {
    if (synced.insert(parent_folder(file.path())).second) sync_parent_folder(file.path());
  }
}

}  // namespace pt2kit
