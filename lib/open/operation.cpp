#include "lib/open/operation.h"

#include <unistd.h>
#include <algorithm>
#include <set>
#include "formats/store/store.h"
#include "formats/support/text.h"
#include "lib/open/location.h"

namespace pt2kit {

Operation::NewFolders::~NewFolders() {
  for (auto path = paths.rbegin(); path != paths.rend(); ++path) rmdir(path->c_str());
}

void refuse_url_as_output(const Path& path) {
  if (is_url(path.native()))
    fail_usage("the output {} is a URL; only 'pt2 publish' writes to a store", shown_location(path));
}

void Operation::follow(const ValueRules& rules, std::vector<std::string> excluded) {
  validate_check_names(rules.allow);
  rules_ = rules;
  has_rules_ = true;
  excluded_ = std::move(excluded);
}

void Operation::settle_doubts(TensorSet& set) const {
  std::erase_if(set.non_tensors, [&](const std::string& name) { return matches_any(excluded_, name); });
  std::vector<std::string> plain_values;
  for (const std::string& name : set.non_tensors) {
    if (leaf_name(name) != "_extra_state") {
      plain_values.push_back(name);
      continue;
    }
    set.doubts.push_back({Check::extra_state,
                          fmt::format("{}: a module's extra state is no tensor, so it would be dropped", name),
                          "Keep that state in a buffer of the module."});
  }
  if (!plain_values.empty())
    set.warnings.push_back(
        fmt::format("{}: left out what is no named tensor: {}", set.name, first_few(std::move(plain_values))));
  Faults faults(rules_.allow);
  for (const Doubt& doubt : set.doubts) {
    if (has_rules_) {
      faults.add(doubt);
    } else {
      set.warnings.push_back(doubt.problem);
    }
  }
  faults.refuse_if_any(fmt::format("cannot take {} as it is", set.name));
}

void Operation::inherit_permissions() {
  for (const Path& path : inputs_.paths()) {
    if (struct stat status{}; inputs_.is_local(path) && stat(path.c_str(), &status) == 0) readers_.narrow_to(status);
  }
  // The files in a private folder are often readable by all.
  for (const auto& [given, location] : locations) {
    if (struct stat status{};
        location != nullptr && !location->tree && stat(given.c_str(), &status) == 0 && S_ISDIR(status.st_mode))
      readers_.narrow_to(status);
  }
}

void Operation::create_folder(const Path& path, const Path& original) {
  refuse_url_as_output(path);
  if (is_folder(path)) return;
  if (is_present(path)) fail_usage("the output {} must be a folder, and is a file", path.string());
  new_folders_.paths.push_back(path);
  struct stat status{};
  const mode_t mode = stat(original.c_str(), &status) == 0 ? (status.st_mode & 0777) | S_IRWXU : 0777;
  if (mkdir(path.c_str(), mode) != 0) fail_errno("create", path.string());
}

void Operation::create_folders_for(const Path& top, const Path& name) {
  for (Path folder = top; const Path& part : name.parent_path()) create_folder(folder /= part);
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
  return outputs_.emplace_front(path, OutputFile::Links::replace, readers_);
}

OutputFile& Operation::create(const Path& path, OutputFile::Links links) {
  claim_output(path);
  if (links == OutputFile::Links::follow) warn_of_link(path);
  return outputs_.emplace_back(path, links, readers_);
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
  if (on_damage_ == OnDamage::warn) {
    audit_.finish_with_warnings(job_, warnings);
  } else {
    audit_.finish(job_);
  }
  if (judge) judge();
  if (rules_.strict) {
    Faults faults;
    for (const auto* list : {&warnings_, &warnings}) {
      for (const std::string& warning : *list) faults.add("{}", warning);
    }
    faults.refuse_if_any("--strict refuses what would be a warning");
  }
  job_.check_cancelled();
  // The writer may be a program that takes no lock, or the file system may have no locks.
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
