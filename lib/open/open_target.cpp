#include "lib/open/open_target.h"

#include "formats/checkpoint/checkpoint.h"
#include "formats/io/sniff.h"
#include "formats/pt2/notes.h"
#include "formats/zip/journal.h"
#include "lib/open/archive_lock.h"

namespace pt2kit {
namespace {

/// An operation takes no second lock while it holds its target's, or two of them could wait for each other.
Bytes open_shared(Operation& operation, const Path& path) {
  const Sharing sharing = operation.holds_target() ? Sharing::unlocked : Sharing::with_readers;
  return operation.inputs().take(open_to_read(path, sharing, operation.job()));
}

Archive open_to_rewrite(Operation& operation, const Path& path, const Path& output) {
  if (is_folder(path)) return open_archive(operation, path);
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

}  // namespace

OpenTarget open_target(Operation& operation, const Path& path, const Destination& destination) {
  using enum Destination::Kind;
  OpenTarget target = destination.kind == in_place
                          ? open_in_place(operation, path)
                          : OpenTarget{destination.kind == new_file ? open_to_rewrite(operation, path, destination.path)
                                                                    : open_archive(operation, path),
                                       destination};
  operation.hold_target(path, destination.path);
  if (operation.audit() != nullptr)
    check_folder_digest(target.archive.container, target.archive.notes, operation.job());
  return target;
}

Container open_container(Operation& operation, const Path& path) {
  return is_folder(path) ? open_archive_folder(path, operation.inputs())
                         : open_container(open_shared(operation, path), operation.audit());
}

Archive open_archive(Operation& operation, const Path& path) {
  return read_archive(open_container(operation, path), {operation.audit()});
}

std::optional<Archive> open_if_archive(Operation& operation, const Path& path) {
  if (is_folder(path)) {
    // A checkpoint's folder may hold an unzipped archive beside its own files.
    const bool is_archive =
        is_present(path / kFlatGraphEntry) || (is_archive_folder(path) && checkpoint_files(path).empty());
    return is_archive ? std::optional(open_archive(operation, path)) : std::nullopt;
  }
  if (!looks_like_zip(file_start(*open_bytes(path)))) return std::nullopt;
  ZipIndex zip = read_zip(open_shared(operation, path), operation.audit());
  if (!is_archive_zip(zip)) return std::nullopt;
  return read_archive(container_of(std::move(zip)), {operation.audit()});
}

}  // namespace pt2kit
