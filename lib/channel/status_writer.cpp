#include "lib/channel/status_writer.h"

namespace pt2kit {
namespace {

constexpr double kHeartbeatSeconds = 30;
constexpr size_t kMostErrorBytes = 2048;

}  // namespace

StatusWriter::StatusWriter(const PullOptions& options, const ChannelWatch& watch, double interval_seconds,
                           const Execution& execution)
    : options_(options),
      watch_(watch),
      interval_seconds_(interval_seconds),
      execution_{.cancel = execution.cancel},
      status_{.name = options.report} {
  check_name_text("the name of --report", options.report, kReplicaNameBytes);
  refuse_url_as_output(options.status_file);
  if (!options.status_file.empty() && !is_folder(parent_folder(options.status_file)))
    fail_not_found("the folder {} does not exist", parent_folder(options.status_file).string());
}

void StatusWriter::record_version(std::optional<std::string> version, std::string entry_id) {
  is_written_ &= entry_id == status_.entry_id;
  status_.version = std::move(version);
  status_.entry_id = std::move(entry_id);
}

void StatusWriter::record_details(Json details) {
  is_written_ &= details == details_;
  details_ = std::move(details);
}

std::optional<Error> StatusWriter::write(const std::string& state, const std::optional<std::string>& error) {
  const std::optional<std::string> shown =
      error ? std::optional(printable(error->substr(0, kMostErrorBytes))) : std::nullopt;
  const Time now = time_now();
  const bool is_due = !is_written_ || state != status_.state || shown != status_.error ||
                      now - status_.time >= static_cast<Time>(kHeartbeatSeconds * 1000);
  if (!is_due) return std::nullopt;
  status_.state = state;
  status_.error = shown;
  status_.time = now;
  status_.follows = options_.at.empty() ? watch_.version() : options_.at;
  // Two heartbeats may be missed before the follower counts as silent.
  if (interval_seconds_ > 0)
    status_.next_by = now + static_cast<Time>(3000 * std::clamp(interval_seconds_, kHeartbeatSeconds, 1e9));
  std::optional<Error> failure;
  const auto attempt = [&](const auto& work) {
    try {
      work();
    } catch (const Error& cause) {
      if (cause.kind() == ErrorKind::usage || cause.kind() == ErrorKind::cancelled) throw;
      failure = Error(cause.kind(), fmt::format("cannot write the status: {}", cause.what()));
    }
  };
  attempt([&] { write_file(); });
  attempt([&] { write_report(execution_); });
  is_written_ = !failure;
  return failure;
}

void StatusWriter::write_last() noexcept {
  try {
    status_.next_by = time_now() - 1;
    write_file();
    // A store that cannot be reached would hold up the end.
    if (is_written_) write_report({});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the last report soon counts as silent anyway.
  }
}

void StatusWriter::write_file() const {
  if (options_.status_file.empty()) return;
  Json document = {{"format_version", 1}};
  document.update(status_.members());
  for (const auto& [key, value] : details_.items()) document.emplace(key, Json(value));
  OutputFile file(options_.status_file);
  file.write(0, as_bytes(dump_json(document) + "\n"));
  file.publish_unsynced();
}

void StatusWriter::write_report(const Execution& execution) const {
  if (options_.report.empty()) return;
  const Job job(execution);
  const std::shared_ptr<Channel> channel = watch_.last_channel(std::make_shared<Transfers>(job));
  if (!channel) return;
  channel->store().check_writable();
  // A channel that has gone is not made again as a folder of reports.
  if (!is_url(channel->name()) && !channel->read_record(kChannelMarkerKey)) return;
  channel->store().put(channel->key_of(replica_key(options_.report)), channel->text_of(status_.members()));
}

}  // namespace pt2kit
