#include "lib/describe/channel_info.h"

#include "formats/channel/route.h"
#include "formats/channel/snapshot.h"
#include "formats/support/fail.h"
#include "lib/describe/checks.h"

namespace pt2kit {
namespace {

std::vector<LogEntry> kept_entries(Channel& channel) {
  const LogEntry newest = channel.version({});
  channel.base_of(newest);
  return channel.entries(channel.newest_prune().first, newest.number);
}

/// A store that cannot be reached gives no answer.
template <typename Check>
void check_part(const std::string& subject, VerifyReport& report, const Check& check) {
  try {
    check();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::invalid) throw;
    add_fault(report, subject, error.what(), kRestore);
  }
}

}  // namespace

std::vector<VersionInfo> list_versions(Channel& channel) {
  std::vector<VersionInfo> versions;
  for (const LogEntry& entry : kept_entries(channel)) {
    versions.push_back({.version = entry.version,
                        .number = entry.number,
                        .time = time_text(entry.time),
                        .delta_bytes = entry.delta && !versions.empty() ? entry.delta->size : 0,
                        .snapshot_bytes = channel.snapshot_of(entry) ? entry.snapshot_bytes : 0});
  }
  return versions;
}

void check_channel(Channel& channel, Job& job, VerifyReport& report) {
  std::vector<LogEntry> entries;
  check_part(channel.name(), report, [&] {
    channel.check_no_gap();
    entries = kept_entries(channel);
  });
  for (size_t i = 0; i < entries.size(); ++i) {
    const LogEntry& entry = entries[i];
    const std::string subject = "version " + printable(entry.version);
    check_part(subject, report, [&] {
      if (channel.number_of(entry.version) != entry.number)
        fail_damaged("{} is missing or names another entry",
                     channel.store().name_of(channel.key_of(name_key(entry.version))));
    });
    check_part(subject, report, [&] {
      if (i > 0)
        report.bytes_checked += fetch_deltas(channel, std::span(entries).subspan(i - 1, 2), job)->payloads->size();
    });
    check_part(subject, report, [&] {
      const std::optional<StoredObject> manifest = channel.snapshot_of(entry);
      if (!manifest && i == 0) fail_damaged("it is the oldest, and has no snapshot");
      if (!manifest) return;
      const Snapshot snapshot = Snapshot::read(channel, *manifest);
      snapshot.check(channel, job);
      report.bytes_checked += snapshot.bytes();
    });
  }
}

}  // namespace pt2kit
