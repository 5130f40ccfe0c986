#include "lib/channel/publisher_state.h"

#include "formats/support/text.h"
#include "lib/channel/parts/part_set.h"
#include "lib/extract/dtype_choice.h"
#include "pt2kit/lent_tensors.h"

namespace pt2kit {
namespace {

void check_is_newest(Channel& channel, const std::string& expected) {
  if (expected.empty()) return;
  const LogEntry newest = channel.version({});
  const std::map<std::string, TagRecord::Tagged> tags = channel.tags();
  const bool is_tagged_so = tags.contains(expected) && tags.at(expected).entry == newest.number;
  if (!Channel::is_called(newest, expected) && !is_tagged_so)
    fail_conflict("the newest version of {} is {}, and --if-at demands {}", channel.name(), printable(newest.version),
                  printable(expected));
}

/// Whether a location that is no channel itself is CHANNEL@VERSION.
bool names_version(Operation& operation, const Path& location) {
  return location.native().find('@') != std::string::npos && find_channel(operation, location).channel;
}

void check_texts(const NewVersion& version) {
  check_name_text("a version", version.name, kVersionBytes);
  check_meta(version.meta);
}

/// The names and shapes of a fresh version, with no values.
std::vector<TensorView> outline_of(const PartSet& parts) {
  std::vector<TensorView> views;
  for (const auto& [name, dtype, shape] : parts.fresh_tensors())
    views.push_back({.name = name, .dtype = std::string(name_of(dtype)), .shape = {0}, .whole_shape = shape});
  return views;
}

std::string healing_text(const std::string& damage) {
  return fmt::format(
      "{}. So this version is stored whole, which mends the channel; 'pt2 verify' names the lost versions", damage);
}

}  // namespace

PublisherState::PublisherState(Path location, PublishOptions options)
    : location_(std::move(location)), options_(std::move(options)) {
  chosen_dtype(options_.dtype);
  validate_check_names(options_.allow);
  if (!is_url(location_.native())) address_in_folder(location_);
  // A trainer may change its folder later.
  for (Path* path : {&location_, &options_.files}) {
    if (options_.keep_copy && !path->empty() && !is_url(path->native())) *path = std::filesystem::absolute(*path);
  }
}

PublishReport PublisherState::publish(const Publication& publication, const Execution& execution) {
  check_texts(publication.version);
  if (publication.parts == nullptr && !publication.source.empty()) {
    const std::shared_ptr<void> held = rank_.hold(execution);
    rank_.value = {};  // The publisher keeps either a rank's slices or the whole weights.
  }
  const std::shared_ptr<void> held = memory_guard_.hold(execution);
  Progress progress;
  for (unsigned lost = 1;; ++lost) {
    Operation operation(execution);
    operation.follow(options_, options_.names.exclude);
    if (std::optional<PublishReport> report = try_publish(operation, publication, progress)) {
      // These warnings are no fault of the source, so --strict does not refuse them.
      report->warnings.insert(report->warnings.begin(), progress.warnings.begin(), progress.warnings.end());
      return std::move(*report);
    }
    back_off(shown_location(location_), lost, operation.job());
  }
}

std::shared_ptr<RankPart> PublisherState::prepare_part(const Path& slices, const NewVersion& version,
                                                       const Execution& execution) {
  check_texts(version);
  Operation operation(execution);
  operation.follow(options_, options_.names.exclude);
  const std::shared_ptr<Channel> channel =
      find_channel_to_write(find_address(location_, operation.transfers()), operation.transfers());
  if (!channel && names_version(operation, location_)) open_channel_to_write(operation, location_);
  {
    const std::shared_ptr<void> held = memory_guard_.hold(execution);
    check_same_channel(channel.get());
    memory_.copy.reset();
  }
  if (channel && channel->log_end().number > 0) check_is_newest(*channel, version.if_at);
  const std::shared_ptr<void> held = rank_.hold(execution);
  return PartMaker(operation, location_, {.source = slices, .version = version}, options_, rank_.value)
      .after_newest(channel);
}

std::shared_ptr<RankPart> PublisherState::prepare_next_part(const Path& slices, const NewVersion& version,
                                                            const Execution& execution) {
  check_texts(version);
  Operation operation(execution);
  operation.follow(options_, options_.names.exclude);
  const std::shared_ptr<void> held = rank_.hold(execution);
  return PartMaker(operation, location_, {.source = slices, .version = version}, options_, rank_.value)
      .after_last_part();
}

PublishReport PublisherState::commit_parts(const std::vector<std::string>& descriptions, const NewVersion& version,
                                           const Execution& execution) {
  const PartSet parts(descriptions);
  const LentTensors outline(parts.is_fresh() ? outline_of(parts) : std::vector<TensorView>());
  PublishReport report = publish({.source = outline.path(), .version = version, .parts = &parts}, execution);
  report.changes.clear();  // Only the ranks have seen the values.
  if (report.published) report.bytes_written += parts.bytes();
  return report;
}

void PublisherState::check_same_channel(const Channel* channel) const {
  if (channel_id_.empty() || (channel != nullptr && channel->id() == channel_id_)) return;
  (channel == nullptr ? fail_not_found : fail_conflict)(
      "the channel that this publisher wrote to is no longer at {}; is its disk mounted? A new Publisher {}",
      shown_location(location_), channel == nullptr ? "begins another channel" : "writes to the channel that is there");
}

std::optional<PublishReport> PublisherState::try_publish(Operation& operation, const Publication& publication,
                                                         Progress& progress) {
  const StoreAddress address = find_address(location_, operation.transfers());
  std::shared_ptr<Channel> channel = find_channel_to_write(address, operation.transfers());
  check_same_channel(channel.get());
  if (!channel && (publication.source.empty() || names_version(operation, location_)))
    channel = open_channel_to_write(operation, location_);
  if (publication.parts != nullptr && !publication.version.dry_run) publication.parts->check_stored(channel.get());
  const bool is_first = !publication.source.empty() && (!channel || channel->log_end().number == 0);
  if (is_first && publication.parts != nullptr && !publication.parts->is_fresh())
    fail_conflict("{} no longer has the version that these parts change", address.name());
  return is_first ? try_first(operation, address, publication) : try_next(operation, channel, publication, progress);
}

std::optional<PublishReport> PublisherState::try_first(Operation& operation, const StoreAddress& address,
                                                       const Publication& publication) {
  const NewVersion& version = publication.version;
  if (!version.if_at.empty())
    fail_conflict("{} has no version yet, and --if-at demands {}", address.name(), printable(version.if_at));
  LogEntry entry{.number = 1, .version = version.name, .meta = version.meta};
  FreshVersion first(operation, publication, options_, {}, entry);
  if (version.dry_run) check_channel_can_begin(address);
  const std::shared_ptr<Channel> channel = version.dry_run ? nullptr : make_channel(address, operation.transfers());
  if (channel && channel->log_end().number > 0) return std::nullopt;
  EntryWriter writer(channel.get(), std::move(entry));
  writer.set_snapshot(write_snapshot(writer.batch, first.files(), operation.job()));
  ChangeReport report;
  operation.defer([&] { writer.commit(report.warnings); });
  operation.finish(report.warnings, [&] { first.conclude(report); });
  if (channel && writer.is_published()) {
    channel_id_ = channel->id();
    memory_.last_written = writer.entry;
  }
  return writer.report(std::move(report));
}

// A delta on top of a restored backup would pass over the versions that were lost, so the trainer must hear of that.
void PublisherState::check_same_history(Channel& channel, const Publication& publication, Progress& progress) {
  if (!memory_.last_written) return;
  const LogEntry& own = *memory_.last_written;
  bool is_gone = own.number > channel.log_end().number;
  if (!is_gone) damage_in([&] { is_gone = channel.entry(own.number).hash != own.hash; });
  if (!is_gone) return;
  const std::string loss =
      fmt::format("{} no longer has version {}, which this publisher wrote; was a backup restored?", channel.name(),
                  printable(own.version));
  memory_.last_written.reset();
  if (publication.source.empty() && !publication.reverted) fail_conflict("{} Publish the whole weights", loss);
  progress.warnings.push_back(loss);
}

/// Whether `--snapshot` is given a source that describes itself, or asks for another dtype.
bool PublisherState::is_stored_afresh(Operation& operation, Channel& channel, const Publication& publication) const {
  if (!publication.version.snapshot || publication.source.empty()) return false;
  const Location& source = locate(operation, publication.source);
  return asks_for_other_dtype(options_, channel.log_end().last) || !looks_like_checkpoint(source, operation.inputs()) ||
         (!source.loan && operation.inputs().is_folder(source.path));
}

/// Chooses the next way after damage, which may also be the source's own. That damage fails every way in turn.
void PublisherState::go_round(const Error& damage, const Publication& publication, Progress& progress) {
  const NameRules& names = options_.names;
  if (progress.way == Way::afresh) throw damage;
  const bool is_whole = !publication.source.empty() && names.only.empty() && options_.model.empty();
  if (!is_whole || (options_.max_change && !publication.version.snapshot))
    fail_damaged("{}. If the channel is what is damaged, publishing whole weights mends it{}", damage.what(),
                 options_.max_change ? ", with --snapshot or without --max-change" : "");
  if (progress.way == Way::as_change) progress.warnings.push_back(healing_text(damage.what()));
  progress.way = progress.way == Way::as_change && !options_.max_change ? Way::into_last_layout : Way::afresh;
  memory_.copy.reset();
}

std::optional<PublishReport> PublisherState::try_next(Operation& operation, const std::shared_ptr<Channel>& channel,
                                                      const Publication& publication, Progress& progress) {
  check_same_history(*channel, publication, progress);
  check_is_newest(*channel, publication.version.if_at);
  if (publication.parts != nullptr) return try_parts(operation, channel, publication);
  if (is_stored_afresh(operation, *channel, publication)) progress.way = Way::afresh;
  PublishAttempt attempt(operation, channel, publication, options_, memory_);
  std::optional<PublishReport> report;
  try {
    report = progress.way == Way::as_change          ? attempt.as_change()
             : progress.way == Way::into_last_layout ? attempt.into_last_layout()
                                                     : attempt.afresh(progress.is_misfit);
  } catch (const Error& error) {
    const bool is_misfit = attempt.is_misfit() && publication.version.snapshot && !publication.source.empty();
    if (error.kind() != ErrorKind::damaged && !is_misfit) throw;
    if (is_misfit) {
      progress = {Way::afresh, true, std::move(progress.warnings)};
    } else {
      go_round(error, publication, progress);
    }
  }
  if (report && report->published) channel_id_ = channel->id();
  if (const std::optional<std::string>& damage = attempt.damage(); report && damage)
    progress.warnings.push_back(healing_text(*damage));
  return report;
}

std::optional<PublishReport> PublisherState::try_parts(Operation& operation, const std::shared_ptr<Channel>& channel,
                                                       const Publication& publication) {
  const PartSet& parts = *publication.parts;
  const NewVersion& version = publication.version;
  if (parts.is_fresh() && !version.snapshot && !version.afresh && (!version.adds_snapshot || options_.max_change))
    fail_conflict(
        "these parts begin a channel, and {} has versions; prepare them again. If the ranks of one run each publish "
        "the whole model, give their publishers a group",
        channel->name());
  PublishAttempt attempt(operation, channel, publication, options_, memory_);
  std::optional<PublishReport> report = parts.is_fresh() ? attempt.afresh(version.afresh) : attempt.from_parts(parts);
  if (report && report->published) channel_id_ = channel->id();
  return report;
}

}  // namespace pt2kit
