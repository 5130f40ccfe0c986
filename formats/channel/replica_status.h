#pragma once

#include "formats/channel/record.h"

namespace pt2kit {

inline const std::string kReplicasFolder = "replicas";
constexpr uint64_t kReplicaNameBytes = 256;

std::string replica_key(const std::string& name);

/// What a replica says of itself, in its status file and in its report to the channel.
struct ReplicaStatus {
  std::string name = {};
  std::optional<std::string> version = {};
  std::string entry_id = {};
  std::optional<std::string> follows = {};  // A tag or a version. It is empty for the newest version.
  std::string state = "starting";
  std::optional<std::string> error = {};
  std::optional<Time> last_contact = {};
  Time time = 0;
  /// The time by which a follower will have written again. A single pull has none.
  std::optional<Time> next_by = {};

  static ReplicaStatus read(const Json& json);
  Json members() const;
};

}  // namespace pt2kit
