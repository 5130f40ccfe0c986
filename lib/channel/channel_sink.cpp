#include "lib/channel/channel_sink.h"

#include <algorithm>

#include "formats/channel/route.h"
#include "formats/checkpoint/safetensors.h"
#include "formats/io/sha256.h"
#include "formats/packed/packed_chain.h"
#include "formats/packed/packed_file.h"
#include "formats/support/text.h"
#include "lib/pack/packer.h"

namespace pt2kit {
namespace {

/// Whether each old value is needed only while it is compared, so that the comparison may overwrite it.
bool reads_old_values_once(const Plan& plan, const Packing& packing) {
  const auto is_plain = [&](const Change& change) {
    return change.form != Form::lora && change.form != Form::packed && !change.quantization &&
           plan.source().at(change.id).views.size() == 1;
  };
  const auto is_apart = [](const Packing::Subject& subject) {
    return subject.edits != nullptr || subject.before.count() == 0;
  };
  return !plan.max_change && std::ranges::all_of(plan.changes, is_plain) &&
         std::ranges::all_of(packing.subjects, is_apart);
}

}  // namespace

bool is_snapshot_due(Channel& channel, const LogEntry& next, double patience) {
  uint64_t bytes = 0;
  const bool is_damaged =
      damage_in([&] { bytes = next.delta_bytes - channel.entry(next.snapshot_at).delta_bytes; }).has_value();
  return is_damaged || static_cast<double>(next.depth) >= std::min(patience, 1.0) * kLongestChain ||
         static_cast<double>(bytes) > patience * static_cast<double>(next.snapshot_bytes);
}

EntryWriter::EntryWriter(Channel* channel, LogEntry next)
    : entry(std::move(next)), batch(channel, Batch::Kind::entry, entry.number) {
  const std::string& name = entry.version;
  if (name.starts_with('#') && parse_integer(name.substr(1)) && name != fmt::format("#{}", entry.number))
    refuse("{} means an entry's number, so no other version may have that name", name);
}

void EntryWriter::set_delta(StoredObject delta, const Channel& channel, const std::map<std::string, FileChange>& files,
                            Job& job) {
  entry.delta_bytes += delta.total_bytes();
  entry.delta = std::move(delta);
  if (files.empty()) return;
  entry.files = write_changed_files(channel, entry.files, files, batch, job);
  entry.files_at = entry.number;
}

void EntryWriter::set_snapshot(const WrittenSnapshot& snapshot) {
  entry.snapshot = snapshot.manifest;
  entry.snapshot_at = entry.number;
  entry.snapshot_bytes = snapshot.bytes;
  entry.depth = 0;
  entry.files.reset();
}

void EntryWriter::commit(std::vector<std::string>& warnings) {
  entry.time = time_now();
  if (batch.commit(entry, warnings)) state_ = batch.is_dry_run() ? State::rehearsed : State::published;
}

void EntryWriter::stand_on(const LogEntry& newest) {
  entry = newest;
  state_ = State::needless;
}

std::optional<PublishReport> EntryWriter::report(ChangeReport changes) const {
  if (state_ == State::open) return std::nullopt;
  PublishReport report;
  static_cast<ChangeReport&>(report) = std::move(changes);
  report.version = entry.version;
  report.number = entry.number;
  report.published = is_published();
  if (state_ == State::needless) return report;
  report.delta_bytes = entry.delta ? entry.delta->total_bytes() : 0;
  report.snapshot_bytes = entry.snapshot ? entry.snapshot_bytes : 0;
  report.values_changed = values_changed;
  report.bytes_written = batch.bytes_written();
  return report;
}

ChannelSink::ChannelSink(std::shared_ptr<Channel> channel, const LogEntry& base, EntryWriter& writer,
                         std::optional<WeightCopy>& copy)
    : channel_(std::move(channel)), base_(base), writer_(writer), copy_(copy) {}

// Restoring the copy cannot be cancelled. If the copy is dropped, the next publish reads it from the channel again.
ChannelSink::~ChannelSink() {
  if (!copy_ || copy_state_ == CopyState::old_values) return;
  try {
    if (copy_state_ == CopyState::changing) {
      copy_.reset();
    } else if (writer_.is_published()) {
      copy_->record(*channel_, writer_.entry);
    } else {
      const std::shared_ptr<PackedDelta> way_back = read_back();
      way_back->reverse();
      copy_->advance(way_back, Job({.threads = threads_}));
    }
  } catch (const std::exception&) {
    copy_.reset();
  }
}

void ChannelSink::run(Operation& operation, Plan& plan) {
  threads_ = operation.job().threads();
  write_delta(plan, operation.job());
  operation.defer([this, &operation, &plan] { commit(operation, plan); });
}

void ChannelSink::write_delta(const Plan& plan, Job& job) {
  constexpr uint64_t kBytesWorthOneRequest = 1 << 20;
  const Target& target = plan.source();
  Packing packing = packing_of(plan, weights_to_pack(plan), [&](WeightId id) { return target.label_of(id); });
  packing.check = BaseCheck::changes;
  if (!copy_ && channel_->store().is_remote()) packing.gap_bytes = kBytesWorthOneRequest;
  packing.updates_before = copy_ && reads_old_values_once(plan, packing);

  file_ = writer_.batch.begin(writer_.batch.object_name("safetensors"));
  if (packing.updates_before) copy_state_ = CopyState::changing;
  const std::map<std::string, std::string> versions{{kBaseVersionKey, base_.version},
                                                    {kVersionKey, writer_.entry.version}};
  writer_.values_changed = write_packed(*file_, std::move(packing), versions, job).tables.changed_words();
  delta_ = file_bytes(file_->file().duplicate());
  if (copy_state_ == CopyState::changing) copy_state_ = CopyState::new_values;
}

std::shared_ptr<PackedDelta> ChannelSink::read_back() const {
  PackedChain chain(delta_);
  chain.add(read_packed_delta(read_safetensors(delta_)));
  return std::make_shared<PackedDelta>(chain.finish());
}

void ChannelSink::commit(Operation& operation, Plan& plan) {
  if (repeats_base && !needs_snapshot && writer_.values_changed == 0 && plan.files.empty())
    return writer_.stand_on(base_);
  const LogEntry& entry = writer_.entry;
  const std::string object = writer_.batch.object_name("safetensors");
  writer_.set_delta({object, delta_->size(), sha256_of(*delta_)}, *channel_, plan.files, operation.job());
  writer_.batch.finish(object, *file_);
  if (copy_ && copy_state_ == CopyState::old_values) {
    copy_state_ = CopyState::changing;
    copy_->advance(read_back(), operation.job());
    copy_state_ = CopyState::new_values;
  }
  if (!writer_.batch.is_dry_run() && (needs_snapshot || is_snapshot_due(*channel_, entry)))
    writer_.set_snapshot(write_new_snapshot(operation, channel_, entry, writer_.batch, copy_ ? &*copy_ : nullptr));
  writer_.commit(plan.report.warnings);
}

void SnapshotSink::run(Operation& operation, Plan& plan) {
  writer_.set_snapshot(write_snapshot(operation, target_, plan, writer_.entry.version, writer_.batch));
  operation.defer([this, &plan] { writer_.commit(plan.report.warnings); });
}

}  // namespace pt2kit
