#include "lib/open/operation.h"

#include <unistd.h>
#include <algorithm>
#include <set>
#include "formats/store/store.h"

namespace pt2kit {

Operation::NewFolders::~NewFolders() {
  for (auto path = paths.rbegin(); path != paths.rend(); ++path) rmdir(path->c_str());
}

void refuse_url_as_output(const Path& path) {
  if (is_url(path.native()))
    fail_usage("the output {} is a URL; only 'pt2 publish' writes to a store", shown_location(path));
}

void Operation::create_folder(const Path& path) {
  refuse_url_as_output(path);
  if (is_folder(path)) return;
  if (is_present(path)) fail_usage("the output {} must be a folder, and is a file", path.string());
  new_folders_.paths.push_back(path);
  if (mkdir(path.c_str(), 0777) != 0) fail_errno("create", path.string());
}

void Operation::claim_output(const Path& path) {
  refuse_url_as_output(path);
  if (const auto input = inputs_.find(path);
      input && path != replaced_target_ && std::ranges::count(replaced_parts_, path) == 0)
    fail_usage("the output would replace {}, which it is made from; name another file", *input);
  if (const auto folder = inputs_.folder_around(path))
    fail_usage("the output would land inside the archive {}, which it is made from; name a file outside it",
               folder->string());
  std::error_code ignored;
  if (!output_paths_
           .insert(std::filesystem::weakly_canonical(std::filesystem::absolute(parent_folder(path), ignored), ignored) /
                   path.filename())
           .second)
    fail_usage("{} would be written twice; give each output a name of its own", path.string());
}

OutputFile& Operation::create_first(const Path& path) {
  claim_output(path);
  return outputs_.emplace_front(path, OutputFile::Links::replace);
}

OutputFile& Operation::create(const Path& path, OutputFile::Links links) {
  claim_output(path);
  if (links == OutputFile::Links::follow) warn_of_link(path);
  return outputs_.emplace_back(path, links);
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
  OutputFile::rename_together(outputs_, update_);
  for (const Path& path : outdated_) unlink(path.c_str());
  try_afterwards("the output is written, but may not survive a power cut", [&] { sync_folders(); });
  new_folders_.paths.clear();
  try_afterwards("", [&] { warnings.insert(warnings.begin(), warnings_.begin(), warnings_.end()); });
}

void Operation::sync_folders() const {
  for (const Path& folder : new_folders_.paths) sync_parent_folder(folder / ".." / "");
  std::set<Path> synced;
  for (const OutputFile& file : outputs_) {
    if (synced.insert(parent_folder(file.path())).second) sync_parent_folder(file.path());
  }
}

}  // namespace pt2kit
