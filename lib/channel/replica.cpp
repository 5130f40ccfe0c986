#include "lib/channel/replica.h"

#include "lib/channel/replica_pull.h"

namespace pt2kit {

Replica::Replica(const Path& given, const PullOptions& options, const Execution& execution)
    : path_(given.has_filename() ? given : given.parent_path()), options_(options), execution_(execution) {
  refuse_url_as_output(given);
  if (path_.empty()) fail_usage("the replica's path is empty");
  if (!is_folder(parent_folder(path_))) fail_not_found("the folder {} does not exist", parent_folder(path_).string());
}

Provenance Replica::present() {
  try {
    Operation operation(execution_, OnDamage::ignore);
    return open_target(operation, locate(operation, path_), {}).weights().provenance;
  } catch (const Error&) {
    return {};  // The pull says what is wrong with it.
  }
}

std::string Replica::state_at(const std::string& entry_id) const {
  struct stat status{};
  stat(path_.c_str(), &status);
  return fmt::format("{} {} {} {}", entry_id, status.st_ino, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

PullReport Replica::pull(const Goal& goal) {
  PullReport report = pull_version(goal, path_, options_.in_place, execution_);
  state_ = state_at(goal.channel->entry_id_of(goal.entry));
  if (report.changed()) served_entry_.clear();
  return report;
}

bool Replica::is_served(const std::string& entry_id) const {
  const Path record = served_record_of(path_);
  return served_entry_ == entry_id || (is_present(record) && open_bytes(record)->size() == entry_id.size() &&
                                       open_bytes(record)->read_all(entry_id.size()) == entry_id);
}

void Replica::record_served(const std::string& entry_id) {
  served_entry_ = entry_id;
  const bool was_current = holds(entry_id);
  OutputFile record(served_record_of(path_), OutputFile::Links::replace);
  record.write(0, as_bytes(entry_id));
  record.publish_unsynced();
  if (was_current) state_ = state_at(entry_id);
}

}  // namespace pt2kit
