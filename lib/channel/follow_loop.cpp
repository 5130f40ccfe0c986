#include "lib/channel/follow_loop.h"

#include "formats/support/pattern.h"
#include "formats/support/shell.h"

namespace pt2kit {
namespace {

/// A store gives each request another id, which makes no new trouble.
std::string without_request_id(const std::string& message) {
  return Pattern(R"( \(request [^)]*\))", fail_invalid).replace(message, "");
}

}  // namespace

FollowLoop::FollowLoop(const Path& channel, Followed& followed, const FollowOptions& options, bool is_following,
                       const Execution& execution)
    : channel_(channel),
      followed_(followed),
      options_(options),
      execution_(execution),
      status_(options, watch_, is_following ? options.interval_seconds : 0, execution) {
  if (is_following && !(options.interval_seconds > 0)) fail_usage("--interval must be longer than 0");
  if (!status_.is_wanted()) return;
  const Provenance present = followed.present();
  status_.record_version(present.version, present.channel_entry);
}

void FollowLoop::write_status(const std::string& state, const std::optional<std::string>& error) {
  status_failure_ = status_.write(state, error);
}

std::optional<PullReport> FollowLoop::reach_goal() {
  Operation operation(execution_, OnDamage::ignore);
  std::optional<PullReport> report;
  delay_ = watch_.reach(
      operation, channel_, options_.at, [&] { return followed_.present().channel_entry; },
      [&](const Goal& goal) { report = pull(goal); });
  if (!delay_) return report;
  if (delay_->keeps_own_version || !report) {
    const Provenance present = followed_.present();
    status_.record_contact();
    status_.record_version(present.version, present.channel_entry);
    report = {.version = present.version.value_or(""), .previous_version = present.version, .way = "none"};
  }
  report->warnings.push_back(delay_warning(*delay_, report->version));
  return report;
}

std::optional<PullReport> FollowLoop::pull(const Goal& goal) {
  const std::string entry_id = goal.channel->entry_id_of(goal.entry);
  status_.record_contact();
  if (followed_.holds(entry_id)) {
    status_.record_version(goal.entry.version, entry_id);
    return hook_failure_ ? std::optional(PullReport{.version = goal.entry.version, .way = "none"}) : std::nullopt;
  }
  if (refusal_ && refusal_->first == entry_id) throw refusal_->second;
  if (entry_id != status_.entry_id() && !status_.entry_id().empty() && !status_.is_failing() && !delay_)
    write_status("behind");
  try {
    PullReport report = followed_.pull(goal);
    status_.record_details(followed_.status_details());
    status_.record_version(goal.entry.version, entry_id);
    return report;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::refused) refusal_.emplace(entry_id, error);
    throw;
  }
}

// The weights have changed whatever happens to a hook, so its failure is no error.
void FollowLoop::run_hooks(PullReport& report) {
  hook_failure_.reset();
  if ((options_.exec.empty() && !options_.on_update) || followed_.is_served(status_.entry_id())) return;
  try {
    if (options_.on_update) options_.on_update(report);
    if (!options_.exec.empty()) {
      ShellCommand command{options_.exec,
                           {{"PT2_VERSION", report.version}, {"PT2_DEST", followed_.destination()}},
                           options_.exec_output};
      if (options_.exec_timeout_seconds > 0) command.most_seconds = options_.exec_timeout_seconds;
      report.exec_status = 127;
      const int status = report.exec_status.emplace(run_shell(command, Job(execution_, thread_interrupt())));
      if (status != 0)
        fail_io("the command of --exec ended with status {}{}", status,
                status == kTimedOutStatus && command.most_seconds ? ", since its time was up" : "");
    }
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::cancelled)
      fail_cancelled("interrupted during the command of --exec; the weights are at version {}",
                     printable(report.version));
    hook_failure_ = error;
    return;
  }
  try {
    followed_.record_served(status_.entry_id());
  } catch (const Error& error) {
    report.warnings.push_back(fmt::format("a later pull will run the command again: {}", error.what()));
  }
}

std::optional<PullReport> FollowLoop::step() {
  constexpr int kMostRaces = 5;
  std::optional<PullReport> report;
  for (int tries = 1;; ++tries) {
    try {
      report = reach_goal();
      break;
    } catch (const Error& error) {
      // A conflict may mean that another pull was quicker.
      if (error.kind() == ErrorKind::conflict && tries < kMostRaces) continue;
      if (error.kind() != ErrorKind::cancelled) write_status("failing", error.what());
      throw;
    }
  }
  if (report) run_hooks(*report);
  if (hook_failure_) {
    write_status("failing", hook_failure_->what());
  } else if (delay_) {
    write_status("behind", delay_->cause);
  } else {
    write_status("current");
  }
  return report;
}

PullReport FollowLoop::pull_once() {
  PullReport report = step().value_or(PullReport());
  for (const std::optional<Error>& failure : {hook_failure_, status_failure_}) {
    if (failure) report.warnings.emplace_back(failure->what());
  }
  return report;
}

bool FollowLoop::may_pass(ErrorKind kind) const {
  if (kind == ErrorKind::refused || kind == ErrorKind::wrong_base) return followed_.outlives_refusals();
  return kind != ErrorKind::usage && kind != ErrorKind::invalid && kind != ErrorKind::broken &&
         kind != ErrorKind::cancelled;
}

std::optional<Error> FollowLoop::poll(bool& is_first) {
  const bool was_hook_failing = hook_failure_.has_value();
  std::optional<PullReport> report;
  try {
    report = with_error_kinds([&] { return step(); });
  } catch (const Error& error) {
    if (!may_pass(error.kind())) throw;
    return error;
  }
  const bool has_run_command = report && report->exec_status && !(was_hook_failing && hook_failure_);
  if (report && (std::exchange(is_first, false) || report->changed() || has_run_command) && options_.on_pull)
    options_.on_pull(*report);
  return hook_failure_;
}

void FollowLoop::follow() {
  constexpr double kLongestPause = 10;
  std::string outage;
  bool is_first = true;
  try {
    write_status("starting");
    for (double pause = 0;;) {
      Job(execution_, thread_interrupt()).pause(pause);
      std::optional<Error> trouble = poll(is_first);
      pause = std::max(options_.interval_seconds, trouble ? std::min(2 * pause, kLongestPause) : 0);
      if (!trouble) trouble = status_failure_;
      const std::string last = std::exchange(outage, trouble ? without_request_id(trouble->what()) : "");
      if (trouble && outage != last && options_.on_outage) options_.on_outage(*trouble);
      if (!trouble && !last.empty() && options_.on_recovery) options_.on_recovery();
    }
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::cancelled) throw;
    status_.write_last();
    fail_cancelled("interrupted; no longer following {}", shown_location(channel_));
  }
}

}  // namespace pt2kit
