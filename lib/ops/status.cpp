#include "formats/channel/replica_status.h"
#include "formats/support/pattern.h"
#include "formats/support/text.h"
#include "lib/open/location.h"
#include "pt2kit/pull.h"

namespace pt2kit {
namespace {

/// A report that cannot be read is listed under its key, so a key is a name too.
void forget_replicas(const Channel& channel, const std::vector<std::string>& names) {
  const Pattern is_key("replicas/[0-9a-f]{64}\\.json", fail_invalid);
  std::vector<std::string> keys;
  for (const std::string& name : names) {
    if (!channel.store().size_of(
            keys.emplace_back(channel.key_of(is_key.matches_whole(name) ? name : replica_key(name)))))
      fail_not_found("{} has no report of {}", channel.name(), printable(name));
  }
  for (const std::string& key : keys) channel.store().remove(key);
}

/// A report that cannot be read is that of a failing replica, which is named by the report's file.
std::vector<ReplicaStatus> read_reports(const Channel& channel) {
  std::optional<std::vector<Store::Item>> items = channel.store().list(channel.key_of(kReplicasFolder));
  if (!items)
    fail_usage("{} has no listings, so its reports cannot be found; name its folder or its bucket", channel.name());
  std::erase_if(*items, [](const Store::Item& item) { return !item.name.ends_with(".json"); });
  std::vector<ReplicaStatus> reports(items->size());
  channel.for_each(items->size(), [&](size_t i) {
    const std::string key = key_below(kReplicasFolder, (*items)[i].name);
    try {
      if ((*items)[i].size > kChannelRecordBytes) fail_damaged("{} is too large", channel.name_of_file(key));
      const std::optional<Record> record = channel.read_record(key);
      if (record)
        reports[i] = reading_record(channel.name_of_file(key), [&] { return ReplicaStatus::read(record->members); });
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::invalid) throw;
      reports[i] = {.name = key, .state = "failing", .error = error.what()};
    }
  });
  std::erase_if(reports, [](const ReplicaStatus& status) { return status.name.empty(); });
  std::ranges::sort(reports, {}, &ReplicaStatus::name);
  return reports;
}

/// A follower writes nothing during a pull or its command, which may take long.
bool is_overdue(const ReplicaStatus& status) {
  constexpr Time kLongestPull = 3600L * 1000;
  const bool is_at_work = status.state == "starting" || status.state == "behind";
  return status.next_by && time_now() - (is_at_work ? kLongestPull : 0) > *status.next_by;
}

/// The id of the entry that a replica should hold, or "" if what it follows is no longer there.
std::string goal_of(Channel& channel, const std::optional<std::string>& follows) {
  try {
    return channel.entry_id_of(channel.version(follows));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::not_found && error.kind() != ErrorKind::damaged) throw;
    return {};
  }
}

}  // namespace

StatusReport status(const Path& location, const StatusOptions& options, const Execution& execution) {
  return operate(execution, OnDamage::ignore, [&](Operation& operation) {
    const ChannelName named = open_channel(operation, location);
    Channel& channel = *named.channel;
    if (named.version)
      fail_usage("status lists every replica, so name the channel {} without a version", channel.name());
    forget_replicas(channel, options.forget);
    // The reports are read first, so that none is newer than the version that it is compared with.
    const std::vector<ReplicaStatus> reports = read_reports(channel);
    StatusReport report{.version = channel.version({}).version};
    std::map<std::optional<std::string>, std::string> goals;
    for (const ReplicaStatus& own : reports) {
      if (!goals.contains(own.follows)) goals[own.follows] = goal_of(channel, own.follows);
      std::string state = own.state == "current" && own.entry_id != goals.at(own.follows) ? "behind" : own.state;
      if (is_overdue(own)) state = "silent";
      report.passed &= state == "current";
      report.replicas.push_back({own.name, own.version, own.follows, state, own.error,
                                 own.last_contact ? std::optional(time_text(*own.last_contact)) : std::nullopt});
    }
    return report;
  });
}

}  // namespace pt2kit
