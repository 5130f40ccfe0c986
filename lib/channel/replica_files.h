#pragma once

#include "lib/open/checkpoint_target.h"

namespace pt2kit {

/// The name that a replica gives a shard which a version has changed, so that an older index cannot reach that shard.
std::string shard_name_for(const std::string& name, const LogEntry& version);

/// A digest of each of a version's files, apart from `weights`.
std::map<std::string, std::string> digests_of_other_files(const Snapshot& version,
                                                          const std::set<std::string>& weights);

/// What a pull does to the files of a replica that hold no weights.
struct OtherFileChanges {
  std::map<std::string, FileChange> files = {};
  std::map<std::string, std::string> digests = {};  // The replica's record of these files afterwards.
  std::vector<std::string> restored = {};           // The files that were missing.
};

/// Compares a replica's record with the files of a version, of which `weights` are passed over. A file that the channel
/// has not changed stays as it is, even if a user has edited it.
OtherFileChanges plan_other_files(const Channel& channel, const Snapshot& version, const LogEntry& entry,
                                  const std::set<std::string>& weights, const Path& replica,
                                  const std::optional<std::map<std::string, std::string>>& record, const Job& job);

}  // namespace pt2kit
