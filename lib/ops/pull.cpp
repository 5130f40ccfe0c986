#include <utility>
#include "formats/support/shell.h"
#include "lib/channel/replica.h"

namespace pt2kit {
namespace {

Path checked_replica(const Path& given) {
  refuse_url_as_output(given);
  const Path replica = given.has_filename() ? given : given.parent_path();
  if (replica.empty()) fail_usage("the replica's path is empty");
  if (!is_folder(parent_folder(replica)))
    fail_not_found("the folder {} does not exist", parent_folder(replica).string());
  return replica;
}

/// A text that changes once the channel has another newest version, or another program has changed the replica.
std::string state_of(const Channel& channel, const LogEntry& goal, const Path& replica) {
  struct stat status{};
  stat(replica.c_str(), &status);
  return fmt::format("{} {} {} {}", channel.entry_id_of(goal), status.st_ino, status.st_mtim.tv_sec,
                     status.st_mtim.tv_nsec);
}

/// Returns nothing, and leaves the replica unopened, if all is as the last pull left it.
std::optional<PullReport> pull_once(const Path& channel, const Path& replica, const PullOptions& options,
                                    const Execution& execution, std::string& state) {
  constexpr int kMostRaces = 5;
  for (int tries = 1;; ++tries) {
    Operation operation(execution);
    // A replica is a copy of a version, whose values its publisher judged.
    operation.follow(
        {.allow_nan = true,
         .allow = {std::string(name_of(Check::shard_copies)), std::string(name_of(Check::adapter_beside))}});
    const ChannelName named = open_channel(operation, channel);
    const LogEntry goal = entry_named(named, options.at);
    if (state == state_of(*named.channel, goal, replica)) return std::nullopt;
    try {
      PullReport report = pull_version(operation, named.channel, goal, replica);
      state = state_of(*named.channel, goal, replica);
      return report;
    } catch (const Error& error) {
      // A conflict means that another pull was quicker.
      if (error.kind() != ErrorKind::conflict || tries == kMostRaces) throw;
    }
  }
}

// The replica has changed whatever happens to the command, so the command's failure is no error.
void run_hook(const Path& replica, const PullOptions& options, const Execution& execution, PullReport& report) {
  if (options.exec.empty() || !report.changed()) return;
  try {
    report.exec_status = run_shell(
        {options.exec, {{"PT2_VERSION", report.version}, {"PT2_DEST", replica.string()}}, options.exec_output},
        Job(execution, thread_interrupt()));
    if (report.exec_status != 0)
      report.warnings.push_back(fmt::format("the command of --exec ended with status {}", *report.exec_status));
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::cancelled)
      fail_cancelled("interrupted during the command of --exec; {} is at version {}", replica.string(),
                     printable(report.version));
    report.exec_status = 127;
    report.warnings.emplace_back(error.what());
  }
}

bool may_pass(ErrorKind kind) {
  return kind == ErrorKind::io || kind == ErrorKind::not_found || kind == ErrorKind::damaged ||
         kind == ErrorKind::conflict;
}

[[noreturn]] void follow_channel(const Path& channel, const Path& replica, const FollowOptions& options,
                                 const Execution& execution) {
  constexpr double kLongestPause = 10;
  std::string state;
  std::string outage;
  for (double pause = 0;;) {
    std::optional<PullReport> report;
    const bool is_first = state.empty();
    try {
      Job(execution, thread_interrupt()).pause(pause);
      report = pull_once(channel, replica, options, execution, state);
      outage.clear();
      pause = options.interval_seconds;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::cancelled)
        fail_cancelled("interrupted; {} no longer follows {}", replica.string(), shown_location(channel));
      if (!may_pass(error.kind())) throw;
      if (std::exchange(outage, error.what()) != error.what() && options.on_outage) options.on_outage(error);
      // Damage is found only by fetching it again.
      pause = std::max(options.interval_seconds,
                       error.kind() == ErrorKind::damaged ? std::min(2 * pause, kLongestPause) : 0);
    }
    if (!report) continue;
    run_hook(replica, options, execution, *report);
    if ((is_first || report->changed()) && options.on_pull) options.on_pull(*report);
  }
}

}  // namespace

PullReport pull(const Path& channel, const Path& replica, const PullOptions& options, const Execution& execution) {
  return with_error_kinds([&] {
    std::string state;
    PullReport report = pull_once(channel, checked_replica(replica), options, execution, state).value_or(PullReport());
    run_hook(replica, options, execution, report);
    return report;
  });
}

void follow(const Path& channel, const Path& replica, const FollowOptions& options, const Execution& execution) {
  if (!options.at.empty()) fail_usage("--follow keeps to the newest version, so it cannot go with --at");
  if (!(options.interval_seconds > 0)) fail_usage("--interval must be longer than 0");
  try {
    follow_channel(channel, checked_replica(replica), options, execution);
  } catch (const std::bad_alloc&) {
    throw current_error();
  }
}

}  // namespace pt2kit
