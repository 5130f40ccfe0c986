#include "lib/channel/publish_attempt.h"

#include "formats/checkpoint/model_config.h"
#include "formats/support/text.h"
#include "lib/extract/dtype_choice.h"
#include "lib/open/model_files.h"

namespace pt2kit {
namespace {

void warn_of_other_dtype(const Target& target, const std::string& wanted, ChangeReport& report) {
  const std::optional<DType> dtype = chosen_dtype(wanted);
  if (dtype && std::ranges::none_of(target.tensor_ids(target.select_models({})),
                                    [&](WeightId id) { return target.at(id).meta.dtype == dtype; }))
    report.warnings.push_back(fmt::format("the channel is not in {}, and keeps its own dtypes", name_of(*dtype)));
}

void describe_weights(LogEntry& entry, const Plan& plan) {
  entry.kind = plan.source().is_checkpoint ? "checkpoint" : "archive";
  if (entry.dtype.empty()) entry.dtype = main_dtype_of(plan.source());
  entry.adapters = plan.provenance.adapters;
}

}  // namespace

void check_is_no_tag(Channel& channel, const std::string& version) {
  if (channel.tags_end().last.value_or(TagRecord()).tags.contains(version))
    refuse("{} is a tag of {}, so no version may have that name", printable(version), channel.name());
}

PublishAttempt::PublishAttempt(Operation& operation, const std::shared_ptr<Channel>& channel,
                               const Publication& publication, const PublishOptions& options, PublisherMemory& memory)
    : operation_(operation),
      channel_(channel),
      publication_(publication),
      options_(options),
      memory_(memory),
      end_(channel->log_end()) {}

// A whole source's own version may be a base, but names only the first entry.
void PublishAttempt::name_entry(LogEntry& entry, const std::optional<std::string>& of_sources) const {
  const std::string own = of_sources.value_or("");
  check_name_text("a version", own, kVersionBytes);
  entry.version = publication_.version.name.empty() && publication_.source.empty() ? own : publication_.version.name;
  if (!entry.version.empty()) check_is_no_tag(*channel_, entry.version);
  entry.bases = bases_for({entry.version, own});
  if (entry.version.empty()) entry.version = channel_->default_name(entry.number);
  entry.meta = publication_.version.meta;
}

bool PublishAttempt::repeats_newest(const LogEntry& base, const LogEntry& entry) const {
  const bool is_named = !entry.bases.empty() && entry.bases[0] == entry.version;
  if (!is_named || end_.damage || !end_.last || end_.last->version != entry.version) return false;
  return end_.last->successor(0).from == base.successor(0).from;
}

std::optional<PublishReport> PublishAttempt::conclude(const EntryWriter& writer, ChangeReport changes,
                                                      const std::vector<StoredObject>& parts) {
  if (writer.is_published()) {
    memory_.last_written = writer.entry;
    memory_.stored.advance(*channel_, writer.entry, parts);
  }
  return writer.report(std::move(changes));
}

std::optional<PublishReport> PublishAttempt::as_change() {
  const LogEntry base = channel_->version(publication_.reverted);
  const bool is_bare = publication_.reverted && publication_.deltas.empty() && !publication_.version.snapshot;
  return is_bare ? as_revert(base) : as_delta(base);
}

std::optional<PublishReport> PublishAttempt::as_revert(const LogEntry& restored) {
  StoredVersion stored;
  stored.move_to(*channel_, restored);
  stored.check_all_present(*channel_);
  LogEntry entry = restored.successor(end_.number + 1);
  entry.reverts_to = restored.number;
  name_entry(entry, std::nullopt);
  const bool is_needless = repeats_newest(restored, entry);
  entry.bases.insert(entry.bases.end(), restored.bases.rbegin(), restored.bases.rend());
  entry.bases = bases_for(entry.bases);
  EntryWriter writer(channel_to_write(), std::move(entry));
  ChangeReport report;
  report.notes.push_back(fmt::format("restores version {}", printable(restored.version)));
  if (is_needless) {
    writer.stand_on(channel_->version({}));
  } else {
    writer.commit(report.warnings);
  }
  return conclude(writer, std::move(report));
}

// A publisher that has the weights in memory goes on with a delta, for the followers, and adds a snapshot.
void PublishAttempt::check_stored(const LogEntry& base) {
  StoredVersion& stored = memory_.stored;
  damage_ = damage_in([&] {
    stored.move_to(*channel_, base);
    if (options_.keep_copy || !publication_.source.empty()) stored.check_some(*channel_);
    if (!memory_.copy) stored.check_all_present(*channel_);
  });
  if (!damage_) return;
  if (!memory_.copy) fail_damaged("{}", *damage_);
  stored.take_files(files_of_version(*channel_, base));
}

std::optional<PublishReport> PublishAttempt::as_delta(const LogEntry& base) {
  std::optional<WeightCopy>& copy = memory_.copy;
  check_stored(base);
  if (options_.keep_copy) bring_copy_to(base);
  const std::optional<OpenTarget> opened =
      copy ? std::nullopt : std::optional(open_model(operation_, locate(operation_, channel_, base)));
  const Target& target = copy ? copy->target() : opened.value().weights();
  Plan plan(target, target.select_models(options_.model));
  plan.list_folder = [&] { return memory_.stored.folder(*channel_, target); };
  try {
    plan_next_version(operation_, channel_, base, plan, publication_, options_);
  } catch (const Error& error) {
    is_misfit_ = error.kind() == ErrorKind::refused;
    throw;
  }
  warn_of_other_dtype(target, options_.dtype, plan.report);

  LogEntry entry = base.successor(end_.number + 1);
  if (publication_.reverted) entry.reverts_to = base.number;
  describe_weights(entry, plan);
  name_entry(entry, plan.version_of_sources);
  const bool repeats_base = base.number == end_.number && repeats_newest(base, entry);
  if (publication_.reverted && publication_.deltas.empty()) {
    entry.bases.insert(entry.bases.end(), base.bases.rbegin(), base.bases.rend());
    entry.bases = bases_for(entry.bases);
  }
  EntryWriter writer(channel_to_write(), std::move(entry));
  ChannelSink sink(channel_, base, writer, copy);
  sink.needs_snapshot = publication_.version.snapshot || publication_.version.adds_snapshot || damage_;
  sink.repeats_base = repeats_base;
  return conclude(writer, carry_out(operation_, plan, sink));
}

void PublishAttempt::bring_copy_to(const LogEntry& entry) {
  std::optional<WeightCopy>& kept = memory_.copy;
  if (!kept || kept->target().provenance.channel_entry != channel_->entry_id_of(entry)) {
    const std::shared_ptr<const PackedDelta> route =
        kept ? fetch_route(*channel_, kept->target().provenance.channel_entry, entry, operation_.job()) : nullptr;
    std::optional<WeightCopy> copy = std::exchange(kept, std::nullopt);  // A failure leaves no half-changed copy.
    if (copy && route) {
      copy->advance(route, operation_.job());
      copy->record(*channel_, entry);
    } else {
      copy.reset();
      const OpenTarget version = open_model(operation_, locate(operation_, channel_, entry));
      copy.emplace(version.weights(), operation_.job()).take_configs(version.weights(), entry);
    }
    kept = std::move(copy);
  }
  if (kept && kept->has_other_files_than(entry))
    kept->take_configs(open_model(operation_, locate(operation_, channel_, entry, Needs::names)).weights(), entry);
}

LogEntry PublishAttempt::entry_with_no_source() const {
  const LogEntry last = end_.last.value_or(LogEntry());
  return {.number = end_.number + 1,
          .delta_bytes = last.delta_bytes,
          .files_at = end_.number + 1,
          .graph_at = last.graph_at,
          .dtype = last.dtype};
}

std::optional<PublishReport> PublishAttempt::into_last_layout() {
  if (!end_.last) fail_damaged("{} has no entry that can be read", channel_->name());
  Location& location = locate(operation_, channel_, *end_.last, Needs::names);
  const OpenTarget opened = open_model(operation_, location);
  const Target& target = opened.weights();
  memory_.stored.take_files(location.files);
  Plan plan(target, target.select_models(options_.model));
  plan.list_folder = [&] { return memory_.stored.folder(*channel_, target); };
  plan_next_version(operation_, channel_, *end_.last, plan, publication_, options_);
  if (!plan.takes_whole_model)
    plan.report.warnings.push_back(
        fmt::format("the weights that the source lacks are those of entry {}, which had the last snapshot",
                    end_.last->snapshot_at));

  LogEntry entry = entry_with_no_source();
  describe_weights(entry, plan);
  name_entry(entry, plan.version_of_sources);
  EntryWriter writer(channel_to_write(), std::move(entry));
  SnapshotSink sink(opened, writer);
  return conclude(writer, carry_out(operation_, plan, sink));
}

EarlierVersion PublishAttempt::earlier_version(std::vector<std::string>& lost) {
  EarlierVersion earlier{.entry = end_.last, .next_name = channel_->default_name(end_.number + 1)};
  const std::map<std::string, Bytes> kept = memory_.stored.kept_files();
  Snapshot snapshot;
  if (!end_.last || damage_in([&] { snapshot = files_of_version(*channel_, *end_.last); })) {
    if (kept.empty()) lost.emplace_back("any config or tokenizer that it had");
    earlier.files = kept;
  }
  if (earlier.entry && !snapshot.files.empty())
    earlier.entry->kind = snapshot.find("") != nullptr ? "archive" : "checkpoint";
  for (const Snapshot::Member& file : snapshot.files) {
    const bool is_main =
        !Path(file.name).has_parent_path() && holds_weights(file.name) && heads_among({file.name}).empty();
    if (file.name.empty() || is_main) continue;
    if (!damage_in([&] { Snapshot{{file}}.check(*channel_, operation_.job()); })) {
      earlier.files[file.name] = file.open(*channel_, file.name);
    } else if (kept.contains(file.name)) {
      earlier.files[file.name] = kept.at(file.name);
    } else {
      lost.push_back(file.name);
    }
  }
  return earlier;
}

std::optional<PublishReport> PublishAttempt::afresh(bool must_bring_config) {
  std::vector<std::string> lost;
  const EarlierVersion earlier = earlier_version(lost);
  LogEntry entry = entry_with_no_source();
  entry.version = publication_.version.name;
  entry.meta = publication_.version.meta;
  if (!entry.version.empty()) check_is_no_tag(*channel_, entry.version);
  FreshVersion fresh(operation_, publication_, options_, earlier, entry);
  if (must_bring_config && !fresh.has_own_config() && earlier.files.contains(kConfigName))
    refuse(
        "the source has other shapes or names than {}, so the channel's config would not fit it; give its own with "
        "--files",
        channel_->name());
  if (entry.kind == "archive" && end_.last) {
    std::vector<std::string> ignored;
    damage_in([&] {
      const Source source = open_source(operation_, locate(operation_, publication_.source), {}, {});
      if (!graph_changes(operation_, channel_, *end_.last, source, {}, ignored).empty()) entry.graph_at = entry.number;
    });
  }
  EntryWriter writer(channel_to_write(), std::move(entry));
  writer.set_snapshot(write_snapshot(writer.batch, fresh.files(), operation_.job()));
  ChangeReport report;
  operation_.defer([&] { writer.commit(report.warnings); });
  operation_.finish(report.warnings, [&] { fresh.conclude(report); });
  std::erase_if(lost, [&](const std::string& name) {
    return std::ranges::count(fresh.files(), name, &SnapshotFile::name) > 0 ||
           (fresh.has_own_config() && earlier.files.empty());
  });
  if (!lost.empty() && writer.entry.kind != "archive")
    report.warnings.push_back(
        fmt::format("the channel has lost {}; publish those files again with --files", printable(first_few(lost))));
  if (options_.max_change) report.warnings.emplace_back("a source that is stored whole is not held to --max-change");
  return conclude(writer, std::move(report));
}

}  // namespace pt2kit
