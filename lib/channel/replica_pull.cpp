#include "lib/channel/replica_pull.h"

#include <fcntl.h>
#include <unistd.h>
#include "formats/channel/route.h"
#include "formats/io/crc.h"
#include "lib/channel/follower.h"
#include "lib/channel/new_folder.h"
#include "lib/channel/replica_files.h"
#include "lib/channel/swap_sink.h"
#include "lib/open/model_files.h"
#include "lib/sink/checkpoint_copy.h"
#include "lib/sink/pending_archive.h"

namespace pt2kit {
namespace {

uint32_t stamp_for(const std::string& entry_id) { return crc_of(as_bytes(entry_id)); }

/// The name of a file that pt2kit keeps for a replica, inside its folder or beside its file.
Path own_file_of(const Path& replica, const char* suffix) {
  return is_folder(replica) ? replica / suffix : parent_folder(replica) / ("." + replica.filename().string() + suffix);
}

class Pull {
 public:
  Pull(const Goal& goal, const Path& replica, bool is_in_place, const Execution& execution)
      : channel_(goal.channel),
        goal_(goal.entry),
        replica_(replica),
        is_in_place_(is_in_place),
        operation_(execution),
        report_{.version = goal_.version, .way = "none"} {
    // A replica is a copy of a version, whose values its publisher judged.
    operation_.follow(
        {.allow_nan = true,
         .allow = {std::string(name_of(Check::shard_copies)), std::string(name_of(Check::adapter_beside))}});
  }

  PullReport run(bool may_take_deltas) {
    if (NewFolder::is_free(replica_)) {
      make();
    } else {
      update(may_take_deltas);
    }
    if (is_archive_)
      operation_.try_afterwards(
          "", [&] { stamp_crc(File::open(replica_, O_RDONLY), stamp_for(channel_->entry_id_of(goal_))); });
    return std::move(report_);
  }

  bool has_tried_deltas() const { return report_.way == "deltas"; }

 private:
  /// Opens the goal from its snapshot, with a plan that copies it.
  struct WholeVersion {
    explicit WholeVersion(Pull& pull)
        : location(locate(pull.operation_, pull.channel_, pull.goal_)),
          target(open_model(pull.operation_, location)),
          plan(target.weights(), target.weights().select_models({})),
          checkpoint(std::get_if<Checkpoint>(&target.content)) {
      plan.provenance = target.weights().provenance;
      pull.channel_->transfers().expect_whole_files();
      pull.report_.way = "snapshot";
      pull.report_.bytes_read = location.files.bytes() + (location.deltas ? location.deltas->payloads->size() : 0);
      if (checkpoint != nullptr && checkpoint->shards.empty())
        fail_damaged("{} is damaged: its snapshot is not whole tensors in safetensors", checkpoint->name);
    }

    Location& location;
    OpenTarget target;
    Plan plan;
    Checkpoint* checkpoint;
  };

  void check_fits_one_file(const Snapshot& version) const {
    if (version.files.size() > 1)
      fail_usage("{} holds a checkpoint of several files, so its replica is a folder; name one", channel_->name());
  }

  void write_archive(WholeVersion& version) {
    if (is_folder(replica_))
      fail_usage("{} holds an archive, and {} is a folder; name a file, such as {}", channel_->name(),
                 replica_.string(), (replica_ / "model.pt2").string());
    is_archive_ = true;
    PendingArchive(version.target.archive().container, version.plan)
        .write(operation_.create(replica_), operation_.job());
  }

  void make() {
    unlink(served_record_of(replica_).c_str());
    WholeVersion version(*this);
    if (version.checkpoint != nullptr && (replica_.extension() != ".safetensors" || is_folder(replica_)))
      return make_folder(version);
    if (version.checkpoint == nullptr) {
      write_archive(version);
    } else {
      check_fits_one_file(version.location.files);
      version.checkpoint->is_folder = false;
      write_changed_checkpoint(operation_, *version.checkpoint, version.plan, replica_);
    }
    operation_.finish(report_.warnings, [&] {
      if (is_present(replica_)) fail_conflict("another program made {} first", replica_.string());
    });
  }

  void make_folder(WholeVersion& version) {
    version.plan.dropped_files.emplace(kTrainerSettingsName);
    version.plan.provenance.pulled_files =
        digests_of_other_files(version.location.files, version.checkpoint->weight_files());
    NewFolder folder(replica_, channel_->id(), operation_.job());
    write_changed_checkpoint(operation_, *version.checkpoint, version.plan, folder.path());
    operation_.finish(report_.warnings);
    folder.publish();
  }

  [[noreturn]] void refuse_replica(std::string_view reason) const {
    refuse("{} is not a replica of {}, so it is left as it is: {}. Remove it, or pull to another path",
           replica_.string(), channel_->name(), reason);
  }

  OpenTarget open_replica() {
    try {
      Location& location = locate(operation_, replica_);
      if (looks_like_checkpoint(location, operation_.inputs()) || is_folder(replica_))
        return open_target(operation_, location, Destination::in_place());
      return open_target(operation_, location, is_in_place_ ? Destination::in_place() : Destination::file(replica_));
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::refused)
        refuse("{} shares its files with other names through links. Remove it, or put a real copy in its place",
               replica_.string());
      if (std::ranges::count(std::array{ErrorKind::usage, ErrorKind::invalid, ErrorKind::not_found, ErrorKind::damaged},
                             error.kind()) == 0)
        throw;
      refuse_replica(error.what());
    }
  }

  void check_is_replica(const Provenance& provenance) {
    if (!channel_->number_in(provenance.channel_entry))
      refuse_replica(provenance.channel_entry.empty() ? "it was not pulled, or was changed since"
                                                      : "it was pulled from another channel");
    if (provenance.is_modified) refuse_replica("another program has changed its weights");
    // A release that knew no channels keeps the entry's id when it records another version.
    const LogEntry* const present = channel_->find_entry(provenance.channel_entry);
    if (present != nullptr && present->version != provenance.version)
      refuse_replica("its version is not the one that was pulled");
    channel_->check_not_behind(provenance.channel_entry);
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

  void add_other_files(const Checkpoint& replica, const Snapshot& version, const Checkpoint& weights, Plan& plan) {
    if (!replica.is_folder) return check_fits_one_file(version);
    OtherFileChanges changes = plan_other_files(*channel_, version, goal_, weights.weight_files(), replica_,
                                                replica.provenance.pulled_files, operation_.job());
    for (const std::string& name : changes.restored)
      operation_.warn(fmt::format("{} was missing, and is restored", (replica_ / name).string()));
    plan.files = std::move(changes.files);
    plan.provenance.pulled_files = std::move(changes.digests);
  }

  /// Reads the goal's manifest only if the replica's other files may not be the goal's.
  void add_other_files(const Checkpoint& replica, Plan& plan) {
    const LogEntry* const present = channel_->find_entry(replica.provenance.channel_entry);
    const auto& record = replica.provenance.pulled_files;
    const bool has_all =
        !replica.is_folder ||
        (record && std::ranges::all_of(*record, [&](const auto& file) { return is_present(replica_ / file.first); }));
    if (!has_all || present == nullptr || present->files_at != goal_.files_at)
      add_other_files(replica, files_of_version(*channel_, goal_), replica, plan);
  }

  void swap_in(const Checkpoint& replica, const Checkpoint& source, Plan& plan, FileSwap& swap) {
    SwapSink sink(replica, source, goal_, swap);
    report_.warnings = carry_out(operation_, plan, sink).warnings;
    swap.commit();
    try {
      swap.settle();
    } catch (const Error& error) {
      report_.warnings.push_back(fmt::format("the next pull will tidy {}: {}", replica_.string(), error.what()));
    }
  }

  void restore_files(const Checkpoint& replica, FileSwap& swap) {
    Plan plan(replica, replica.select_models({}));
    plan.provenance = replica.provenance;
    add_other_files(replica, plan);
    if (plan.files.empty()) return operation_.finish(report_.warnings);
    swap_in(replica, replica, plan, swap);
  }

  bool take_deltas(const OpenTarget& target, FileSwap& swap) {
    const Target& replica = target.weights();
    const DeltaOptions as_published;
    Follower follower(operation_, channel_, goal_, replica.provenance.channel_entry, as_published);
    Plan plan(replica, replica.select_models({}));
    if (!follower.plan_by_deltas(plan)) return false;
    report_.way = "deltas";
    report_.bytes_read = follower.bytes_to_read();
    const auto* const checkpoint = std::get_if<Checkpoint>(&target.content);
    if (checkpoint != nullptr) add_other_files(*checkpoint, plan);
    if (checkpoint != nullptr && !is_in_place_) {
      swap_in(*checkpoint, *checkpoint, plan, swap);
    } else {
      report_.warnings = carry_out(operation_, plan, *sink_for(target)).warnings;
    }
    return true;
  }

  void take_whole(const OpenTarget& target, FileSwap& swap) {
    WholeVersion version(*this);
    const auto* const checkpoint = std::get_if<Checkpoint>(&target.content);
    if ((checkpoint == nullptr) != (version.checkpoint == nullptr))
      refuse_replica("one is an archive, and the other a checkpoint");
    if (checkpoint != nullptr && version.checkpoint != nullptr) {
      add_other_files(*checkpoint, version.location.files, *version.checkpoint, version.plan);
      return swap_in(*checkpoint, *version.checkpoint, version.plan, swap);
    }
    operation_.allow_replacing(replica_);
    write_archive(version);
    operation_.finish(report_.warnings);
  }

  void update(bool may_take_deltas) {
    const Path work = own_file_of(replica_, ".pt2-swap");
    FileSwap& swap = swap_.emplace(parent_folder(work), work.filename().string(), operation_.job());
    const OpenTarget target = open_replica();
    const Provenance& provenance = target.weights().provenance;
    check_is_replica(provenance);
    if (const auto* archive = std::get_if<Archive>(&target.content)) check_not_written_to(*archive);
    report_.previous_version = provenance.version;
    // A killed pull may have left a journal that it had not yet named.
    for (const Path& path : is_folder(replica_) ? list_folder(replica_) : std::vector<Path>()) {
      if (OutputFile::is_temporary(path)) operation_.remove_afterwards(path);
    }
    if (provenance.channel_entry == channel_->entry_id_of(goal_)) {
      if (const auto* checkpoint = std::get_if<Checkpoint>(&target.content)) return restore_files(*checkpoint, swap);
      return operation_.finish(report_.warnings);
    }
    unlink(served_record_of(replica_).c_str());
    if (!may_take_deltas || !take_deltas(target, swap)) take_whole(target, swap);
  }

  const std::shared_ptr<Channel>& channel_;
  const LogEntry& goal_;
  const Path& replica_;
  bool is_in_place_;
  std::optional<FileSwap> swap_;  // The swap is declared before the operation, whose outputs lie in its folder.
  Operation operation_;
  PullReport report_;
  bool is_archive_ = false;
};

}  // namespace

Path served_record_of(const Path& replica) { return own_file_of(replica, ".pt2-served"); }

// Deltas do not fit a replica whose bytes have rotted, and the whole weights then mend it.
PullReport pull_version(const Goal& goal, const Path& replica, bool is_in_place, const Execution& execution) {
  std::string cause;
  {
    Pull by_deltas(goal, replica, is_in_place, execution);
    try {
      return by_deltas.run(true);
    } catch (const Error& error) {
      const bool is_misfit = error.kind() == ErrorKind::wrong_base || error.kind() == ErrorKind::damaged;
      if (!is_misfit || !by_deltas.has_tried_deltas()) throw;
      cause = error.what();
    }
  }
  PullReport report = Pull(goal, replica, is_in_place, execution).run(false);
  report.warnings.push_back(
      fmt::format("all the weights were fetched, since the deltas failed: {}", cause.substr(0, cause.find('\n'))));
  return report;
}

}  // namespace pt2kit
