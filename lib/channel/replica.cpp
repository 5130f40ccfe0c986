#include "lib/channel/replica.h"

#include <fcntl.h>
#include "formats/channel/snapshot.h"
#include "formats/io/crc.h"
#include "lib/channel/follower.h"
#include "lib/channel/new_folder.h"
#include "lib/open/model_files.h"
#include "lib/sink/checkpoint_copy.h"
#include "lib/sink/pending_archive.h"
#include "lib/sink/sink.h"

namespace pt2kit {
namespace {

uint32_t stamp_for(const std::string& entry_id) { return crc_of(as_bytes(entry_id)); }

class Pull {
 public:
  Pull(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& goal, const Path& replica)
      : operation_(operation),
        channel_(channel),
        goal_(goal),
        replica_(replica),
        report_{.version = goal.version, .way = "none"} {}

  PullReport run() {
    if (NewFolder::is_free(replica_)) {
      make();
    } else {
      update();
    }
    if (is_archive_)
      operation_.try_afterwards(
          "", [&] { stamp_crc(File::open(replica_, O_RDONLY), stamp_for(channel_->entry_id_of(goal_))); });
    return std::move(report_);
  }

 private:
  OpenTarget open_goal() {
    Location& location = locate(operation_, channel_, goal_);
    OpenTarget version = open_model(operation_, location);
    report_.way = "snapshot";
    report_.bytes_read = goal_.snapshot_bytes + (location.deltas ? location.deltas->payloads->size() : 0);
    return version;
  }

  void make() {
    OpenTarget version = open_goal();
    Plan plan(version.weights(), version.weights().select_models({}));
    plan.provenance = version.weights().provenance;
    auto* checkpoint = std::get_if<Checkpoint>(&version.content);
    if (checkpoint != nullptr && checkpoint->shards.empty())
      fail_damaged("{} is damaged: its snapshot is not whole tensors in safetensors", checkpoint->name);
    if (checkpoint == nullptr || (replica_.extension() == ".safetensors" && !is_folder(replica_)))
      return make_file(version, plan);
    plan.dropped_files.emplace(kTrainerSettingsName);
    NewFolder folder(replica_, channel_->id(), operation_.job());
    write_changed_checkpoint(operation_, *checkpoint, plan, folder.path());
    operation_.finish(report_.warnings);
    folder.publish();
  }

  void make_file(OpenTarget& version, Plan& plan) {
    if (is_folder(replica_))
      fail_usage("{} holds an archive, and {} is a folder; name a file, such as {}", channel_->name(),
                 replica_.string(), (replica_ / "model.pt2").string());
    if (auto* checkpoint = std::get_if<Checkpoint>(&version.content)) {
      if (operation_.inputs().list(parent_folder(checkpoint->lead)).size() > 1)
        fail_usage("{} holds a checkpoint of several files, so its replica is a folder; name one", channel_->name());
      checkpoint->is_folder = false;
      write_changed_checkpoint(operation_, *checkpoint, plan, replica_);
    } else {
      is_archive_ = true;
      PendingArchive(version.archive().container, plan).write(operation_.create(replica_), operation_.job());
    }
    operation_.finish(report_.warnings, [&] {
      if (is_present(replica_)) fail_conflict("another program made {} first", replica_.string());
    });
  }

  [[noreturn]] void refuse_replica(std::string_view reason) const {
    refuse("{} is not a replica of {}, so it is left as it is: {}. Remove it, or pull to another path",
           replica_.string(), channel_->name(), reason);
  }

  OpenTarget open_replica() {
    try {
      return open_target(operation_, locate(operation_, replica_), Destination::in_place());
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::refused)
        refuse(
            "{} shares its files with other names through links, which would change too. Remove it, or put a real copy "
            "in its place",
            replica_.string());
      if (std::ranges::count(std::array{ErrorKind::usage, ErrorKind::invalid, ErrorKind::not_found, ErrorKind::damaged},
                             error.kind()) == 0)
        throw;
      refuse_replica(error.what());
    }
  }

  void check_is_replica(const Provenance& provenance) {
    const std::optional<uint64_t> number = channel_->number_in(provenance.channel_entry);
    if (!number)
      refuse_replica(provenance.channel_entry.empty() ? "it was not pulled, or was changed since"
                                                      : "it was pulled from another channel");
    if (provenance.is_modified) refuse_replica("another program has changed its weights");
    // A release that knew no channels keeps the entry's id when it records another version.
    if (*number <= channel_->version({}).number && channel_->entry(*number).version != provenance.version)
      refuse_replica("its version is not the one that was pulled");
  }

  /// Checks an archive's content. A checkpoint's files get the same check when the checkpoint is opened.
  void check_not_written_to(const Archive& archive) {
    is_archive_ = true;
    if (has_crc_stamp(replica_, stamp_for(archive.provenance.channel_entry))) return;
    for (const Entry& entry : archive.container.entries) {
      if (entry.crc && crc_of(*entry.bytes, operation_.job()) != entry.crc)
        refuse_replica(entry.bytes->name() + " does not match its CRC");
    }
  }

  void restore_missing_files() {
    const Snapshot snapshot = Snapshot::read(
        *channel_, channel_->snapshot_of(channel_->entry(channel_->base_of(goal_))).value_or(StoredObject()));
    for (size_t i = 0; i < snapshot.files.size(); ++i) {
      const Path name = snapshot.files[i].name;
      if (name.empty() || name == kTrainerSettingsName || is_present(replica_ / name)) continue;
      operation_.create_folders_for(replica_, name);
      std::vector<PartRun> runs{{{part_of(snapshot.open(*channel_, i, name))}}};
      write_runs(runs, operation_.create(replica_ / name, OutputFile::Links::replace), Checksums::none,
                 operation_.job());
      operation_.warn(fmt::format("{} was missing, and is restored", (replica_ / name).string()));
    }
  }

  Plan plan_update(const Target& replica) {
    const DeltaOptions as_published;
    Follower follower(operation_, channel_, goal_, replica.provenance.channel_entry, as_published);
    std::optional<Plan> plan(std::in_place, replica, replica.select_models({}));
    report_.way = "deltas";
    if (!follower.plan_by_deltas(*plan)) {
      report_.way = "snapshot";
      follower.plan_whole(plan.emplace(replica, replica.select_models({})));
    }
    report_.bytes_read = follower.bytes_to_read();
    return std::move(*plan);
  }

  void update() {
    const OpenTarget target = open_replica();
    const Provenance& provenance = target.weights().provenance;
    check_is_replica(provenance);
    if (const auto* archive = std::get_if<Archive>(&target.content)) check_not_written_to(*archive);
    if (is_folder(replica_)) restore_missing_files();
    report_.previous_version = provenance.version;
    // A killed pull may have left a journal that it had not yet named.
    for (const Path& path : is_folder(replica_) ? list_folder(replica_) : std::vector<Path>()) {
      if (OutputFile::is_temporary(path)) operation_.remove_afterwards(path);
    }
    if (provenance.channel_entry == channel_->entry_id_of(goal_)) return operation_.finish(report_.warnings);
    Plan plan = plan_update(target.weights());
    try {
      report_.warnings = carry_out(operation_, plan, *sink_for(target)).warnings;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::wrong_base) throw;
      throw Error(
          error.kind(),
          fmt::format(
              "{} no longer has the weights of its version {}, so it is left as it is. Remove it, and pull again",
              replica_.string(), printable(provenance.version.value_or(""))),
          error.faults());
    }
  }

  Operation& operation_;
  const std::shared_ptr<Channel>& channel_;
  const LogEntry& goal_;
  const Path& replica_;
  PullReport report_;
  bool is_archive_ = false;
};

}  // namespace

PullReport pull_version(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& goal,
                        const Path& replica) {
  return Pull(operation, channel, goal, replica).run();
}

}  // namespace pt2kit
