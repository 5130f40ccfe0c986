#include "lib/open/open_target.h"

#include "formats/checkpoint/checkpoint.h"
#include "formats/io/sniff.h"
#include "formats/journal/recovery.h"
#include "formats/pt2/provenance.h"
#include "lib/open/archive_lock.h"
#include "lib/open/location.h"

namespace pt2kit {
namespace {

/// An operation takes no second lock while it holds its target's, or two operations could wait for each other.
Bytes open_shared(Operation& operation, const Path& path) {
  if (!operation.inputs().is_local(path)) return operation.inputs().open(path);
  const Sharing sharing = operation.holds_target() ? Sharing::unlocked : Sharing::with_readers;
  return operation.inputs().take(open_to_read(path, sharing, operation.job()));
}

/// A channel's hashes check every byte that is read. An audit would add nothing, and would read whole entries.
CrcAudit* audit_for(Operation& operation, const Location& location) {
  return location.named.channel ? nullptr : operation.audit();
}

Archive archive_in(Operation& operation, Location& location, Container container) {
  Archive archive = read_archive(std::move(container), {audit_for(operation, location)});
  bring_to_version(location, archive);
  return archive;
}

void check_destination(const Location& location, const Destination& destination) {
  if (location.tree && destination.kind == Destination::Kind::in_place)
    fail_usage(
        "{} cannot be changed in place; {}", location.path.string(),
        location.named.channel ? "'pt2 publish --delta' adds a version to a channel" : "write a local copy with -o");
}

Archive open_to_rewrite(Operation& operation, Location& location, const Path& output) {
  const Path& path = location.path;
  if (!operation.inputs().is_local(path) || is_folder(path)) return open_archive(operation, location);
  if (is_present(journal_path(path))) open_to_update(operation, path);
  const Sharing sharing = is_same_file(path, output) ? Sharing::with_nobody : Sharing::with_readers;
  const Bytes file = operation.inputs().take(open_to_read(path, sharing, operation.job()));
  return read_archive(open_container(file, operation.audit()), {operation.audit()});
}

OpenTarget open_in_place(Operation& operation, const Path& path) {
  if (is_folder(path))
    fail_usage("{} is a folder, which --in-place cannot update; write a new archive with -o", path.string());
  File file = open_to_update(operation, path);
  operation.warn_of_link(path);
  if (const auto names = file.status().st_nlink; names > 1)
    operation.warn(fmt::format("{} is a hard link, so it changes under all its {} names", path.string(), names));
  // An audit would read whole entries. Their CRCs are adjusted and not made afresh, so damage still shows later.
  Archive archive = read_archive(open_container(operation.inputs().take(file.duplicate()), nullptr));
  return {std::move(archive), Destination::in_place(), std::move(file)};
}

void refuse_link(const Path& path) {
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0 || (!S_ISLNK(status.st_mode) && status.st_nlink == 1)) return;
  refuse("{} is a {} link, so others may share it, as in a hub's cache; write a copy with -o, and update that",
         path.string(), S_ISLNK(status.st_mode) ? "symbolic" : "hard");
}

OpenTarget open_checkpoint_target(Operation& operation, Location& location, Destination destination,
                                  const std::string& key) {
  const Path& path = location.path;
  using enum Destination::Kind;
  const Path lead = lead_of(operation, location);
  // Files cannot be replaced together, and the journal gives the same result safely.
  if (!lead.empty() && (lead != path || lead.extension() == ".json") &&
      is_same_file(parent_folder(lead), destination.path))
    destination = Destination::in_place();
  std::optional<File> writable;
  if (!lead.empty() && destination.kind == in_place) {
    refuse_link(lead);
    writable = open_to_update(operation, lead);
  } else if (!lead.empty() && operation.inputs().is_local(lead)) {
    if (destination.kind == new_file && is_present(journal_path(lead))) open_to_update(operation, lead);
    const Sharing sharing = is_same_file(path, destination.path) ? Sharing::with_nobody : Sharing::with_readers;
    operation.inputs().take(open_to_read(lead, sharing, operation.job()));
  }
  Checkpoint checkpoint = describe_checkpoint(operation, location, key);
  if (destination.kind != no_file && checkpoint.shards.empty())
    fail_usage(
        "{} can be read but not changed, since it is not whole tensors in safetensors; 'pt2 extract' converts it",
        checkpoint.name);
  for (const Checkpoint::Shard& shard : checkpoint.shards) {
    if (writable) refuse_link(shard.bytes->name());
  }
  read_version(operation, checkpoint, operation.audit() != nullptr ? Scrutiny::unstamped_files : Scrutiny::sizes);
  operation.hold_target(path, destination.path);
  return {std::move(checkpoint), destination, std::move(writable)};
}

}  // namespace

const Target& OpenTarget::weights() const {
  return *std::visit([](const Target& target) { return &target; }, content);
}

OpenTarget open_target(Operation& operation, Location& location, const Destination& destination,
                       const std::string& key) {
  check_destination(location, destination);
  return looks_like_checkpoint(location, operation.inputs())
             ? open_checkpoint_target(operation, location, destination, key)
             : open_archive_target(operation, location, destination);
}

OpenTarget open_model(Operation& operation, Location& location) {
  if (looks_like_checkpoint(location, operation.inputs()))
    return {open_checkpoint_to_read(operation, location, {}), {}};
  return {open_archive(operation, location), {}};
}

Checkpoint open_checkpoint_to_read(Operation& operation, Location& location, const std::string& key) {
  if (const Path lead = lead_of(operation, location); !lead.empty()) open_shared(operation, lead);
  return describe_checkpoint(operation, location, key);
}

OpenTarget open_archive_target(Operation& operation, Location& location, const Destination& destination) {
  using enum Destination::Kind;
  check_destination(location, destination);
  OpenTarget target =
      destination.kind == in_place
          ? open_in_place(operation, location.path)
          : OpenTarget{destination.kind == new_file ? open_to_rewrite(operation, location, destination.path)
                                                    : open_archive(operation, location),
                       destination};
  operation.hold_target(location.path, destination.path);
  auto& archive = std::get<Archive>(target.content);
  if (operation.audit() != nullptr) check_folder_digest(archive.container, archive.provenance, operation.job());
  return target;
}

Container open_container(Operation& operation, Location& location, CrcAudit* audit) {
  return operation.inputs().is_folder(location.path) ? open_archive_folder(location.path, operation.inputs())
                                                     : open_container(open_shared(operation, location.path), audit);
}

Archive open_archive(Operation& operation, Location& location) {
  return archive_in(operation, location, open_container(operation, location, audit_for(operation, location)));
}

std::optional<Archive> open_if_archive(Operation& operation, Location& location) {
  if (looks_like_checkpoint(location, operation.inputs())) return std::nullopt;
  if (operation.inputs().is_folder(location.path)) return open_archive(operation, location);
  ZipIndex zip = read_zip(open_shared(operation, location.path), audit_for(operation, location));
  if (!is_archive_zip(zip)) return std::nullopt;
  return archive_in(operation, location, container_of(std::move(zip)));
}

}  // namespace pt2kit
