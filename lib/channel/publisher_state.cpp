#include "lib/channel/publisher_state.h"

#include "formats/channel/route.h"
#include "formats/checkpoint/safetensors.h"
#include "formats/io/sha256.h"
#include "formats/packed/packed_chain.h"
#include "lib/channel/first_version.h"
#include "lib/plan/change_limit.h"
#include "lib/plan/dtype_choice.h"
#include "lib/plan/judge.h"

namespace pt2kit {
namespace {

void check_version_text(const std::string& version) {
  if (version.size() > kVersionBytes || version.find('\0') != std::string::npos || !is_utf8(version))
    fail_usage("a version is UTF-8 text of at most {} bytes, with no null character", kVersionBytes);
}

void check_unused(Channel& channel, const std::string& version, bool is_given) {
  check_version_text(version);
  // A later entry means that this try will lose its race, and the next one looks again.
  if (const auto number = channel.number_of(version); number && *number <= channel.version({}).number)
    (is_given ? fail_conflict : refuse)("{} has had a version {} already, as its entry {}; {}", channel.name(),
                                        printable(version), *number,
                                        is_given ? "each is used once" : "give this one another with --new-version");
}

void warn_of_other_dtype(const Target& target, const std::string& wanted, ChangeReport& report) {
  const std::optional<DType> dtype = chosen_dtype(wanted);
  if (dtype && std::ranges::none_of(target.tensor_ids(target.select_models({})),
                                    [&](WeightId id) { return target.at(id).meta.dtype == dtype; }))
    report.warnings.push_back(
        fmt::format("the channel did not begin in {}, and keeps its own dtypes", name_of(*dtype)));
}

/// So that a new reader never fetches more than twice the model.
bool needs_snapshot(Channel& channel, const LogEntry& last, const LogEntry& next) {
  const LogEntry base = channel.entry(channel.base_of(last));
  return next.number - base.number >= kLongestChain || next.delta_bytes - base.delta_bytes > last.snapshot_bytes;
}

void set_snapshot(LogEntry& entry, const WrittenSnapshot& snapshot) {
  entry.snapshot = snapshot.manifest;
  entry.snapshot_at = entry.number;
  entry.snapshot_bytes = snapshot.bytes;
}

bool commit(Batch& batch, LogEntry& entry, PublishReport& report) {
  entry.time = time_now();
  report.version = entry.version;
  report.number = entry.number;
  report.delta_bytes = entry.delta ? entry.delta->size : 0;
  report.snapshot_bytes = entry.snapshot ? entry.snapshot_bytes : 0;
  report.bytes_written = batch.bytes_written();
  return batch.commit(entry, report.warnings);
}

std::shared_ptr<const PackedDelta> read_back(const Bytes& file) {
  PackedChain chain(file);
  chain.add(read_packed_delta(read_safetensors(file)));
  return std::make_shared<PackedDelta>(chain.finish());
}

}  // namespace

PublisherState::PublisherState(Path location, PublishOptions options)
    : location_(std::move(location)), options_(std::move(options)) {
  chosen_dtype(options_.dtype);
  validate_check_names(options_.allow);
  if (!is_url(location_.native())) place_in_folder(location_);
  // A trainer may change its folder later.
  if (options_.keep_copy && !is_url(location_.native())) location_ = std::filesystem::absolute(location_);
}

PublishReport PublisherState::publish(const Publication& publication, const Execution& execution) {
  check_version_text(publication.version);
  std::unique_lock lock(mutex_, std::defer_lock);
  for (const Job waiting(execution, thread_interrupt()); !lock.try_lock();) waiting.pause(0.005);
  is_publishing_ = true;
  const std::shared_ptr<void> at_end(nullptr, [this](void*) { is_publishing_ = false; });
  for (unsigned lost = 1;; ++lost) {
    Operation operation(execution);
    operation.follow(options_, options_.names.exclude);
    if (std::optional<PublishReport> report = try_publish(operation, publication)) return std::move(*report);
    back_off(shown_location(location_), lost, operation.job());
  }
}

std::optional<PublishReport> PublisherState::try_publish(Operation& operation, const Publication& publication) {
  const Place place = find_place(location_, operation.transfers());
  place.store->check_writable();
  const ChannelName named =
      publication.source.empty() ? open_channel(operation, location_) : find_channel(operation, location_);
  if (named.version)
    fail_usage("a publish follows the newest version, so name the channel {} without one; --revert goes back",
               named.channel->name());
  const bool is_first = !publication.source.empty() && (!named.channel || !named.channel->newest());
  return is_first ? try_first(operation, place, publication) : try_next(operation, named.channel, publication);
}

std::optional<PublishReport> PublisherState::try_first(Operation& operation, const Place& place,
                                                       const Publication& publication) {
  LogEntry entry{.number = 1, .version = publication.version.empty() ? "1" : publication.version};
  FirstVersion first(operation, publication.source, entry.version, options_);
  entry.adapters = first.adapters();
  const std::shared_ptr<Channel> channel = make_channel(place, operation.transfers());
  if (channel->newest()) return std::nullopt;
  Batch batch(*channel, Batch::Kind::entry, entry.number);
  set_snapshot(entry, write_snapshot(batch, first.files(), operation.job()));
  PublishReport report;
  operation.finish(report.warnings, [&] { first.conclude(report); });
  return commit(batch, entry, report) ? std::optional(std::move(report)) : std::nullopt;
}

std::optional<PublishReport> PublisherState::try_next(Operation& operation, const std::shared_ptr<Channel>& channel,
                                                      const Publication& publication) {
  const LogEntry last = channel->version({});
  if (!publication.version.empty()) check_unused(*channel, publication.version, true);
  if (options_.keep_copy) bring_copy_to(operation, channel, last);
  const std::optional<OpenTarget> opened =
      copy_ ? std::nullopt : std::optional(open_model(operation, locate(operation, channel, last).path));
  const Target& target = copy_ ? copy_->target() : opened.value().weights();
  Plan plan(target, target.select_models(publication.reverted ? "" : options_.model));
  const std::optional<std::string> own_version = plan_next_version(operation, channel, plan, publication, options_);
  warn_of_other_dtype(target, options_.dtype, plan.report);
  LogEntry entry{.number = last.number + 1,
                 .parent = last.hash,
                 .version = publication.version,
                 .snapshot_at = last.snapshot_at,
                 .snapshot_bytes = last.snapshot_bytes,
                 .adapters = plan.notes.adapters};
  if (publication.reverted) entry.reverts_to = channel->version(publication.reverted).number;
  if (entry.version.empty())
    check_unused(*channel, entry.version = own_version.value_or(std::to_string(entry.number)), false);

  Batch batch(*channel, Batch::Kind::entry, entry.number);
  const std::string object = batch.object_name("safetensors");
  const std::unique_ptr<OutputFile> file = batch.begin(object);
  PublishReport report;
  const ChangeLimit limit(plan);
  report.values_changed = write_change(*file, plan, entry.version, operation.job());
  operation.finish(plan.report.warnings, [&] {
    judge(plan, options_);
    limit.judge(operation.job());
  });
  static_cast<ChangeReport&>(report) = std::move(plan.report);
  const Bytes delta = file_bytes(file->file().duplicate());
  entry.delta = {object, delta->size(), sha256_of(*delta)};
  entry.delta_bytes = last.delta_bytes + delta->size();
  const std::shared_ptr<const PackedDelta> steps = copy_ ? read_back(delta) : nullptr;
  batch.finish(object, *file);

  if (needs_snapshot(*channel, last, entry)) {
    std::vector<LogEntry> entries = entries_from_base(*channel, last);
    entries.push_back(entry);
    set_snapshot(entry, fold_snapshot(operation, channel, std::move(entries), batch));
  }
  if (!commit(batch, entry, report)) return std::nullopt;
  if (copy_) advance_copy(*channel, entry, steps, WeightCopy::Origin::this_copy, operation.job());
  return report;
}

void PublisherState::bring_copy_to(Operation& operation, const std::shared_ptr<Channel>& channel,
                                   const LogEntry& entry) {
  const std::string mark = copy_ ? copy_->target().notes.channel_mark : "";
  if (mark == channel->mark_of(entry)) return;
  const std::shared_ptr<const PackedDelta> route = fetch_route(*channel, mark, entry, operation.job());
  route ? advance_copy(*channel, entry, route, WeightCopy::Origin::channel, operation.job()) : copy_.reset();
  if (!copy_) copy_.emplace(open_model(operation, locate(operation, channel, entry).path).weights(), operation.job());
}

// It cannot be cancelled, since the version is published by now.
void PublisherState::advance_copy(const Channel& channel, const LogEntry& entry,
                                  const std::shared_ptr<const PackedDelta>& delta, WeightCopy::Origin origin,
                                  const Job& job) noexcept {
  if (!copy_) return;
  try {
    copy_->advance(delta, origin, channel.name() + "@" + printable(entry.version),
                   {.version = entry.version, .channel_mark = channel.mark_of(entry), .adapters = entry.adapters},
                   Job({.threads = job.threads()}));
  } catch (const std::exception&) {
    copy_.reset();  // It is read from the channel again.
  }
}

}  // namespace pt2kit
