#pragma once

#include <variant>
#include "formats/pt2/archive.h"
#include "lib/open/checkpoint_target.h"
#include "lib/open/location.h"

namespace pt2kit {

/// Where a changed target goes.
struct Destination {
  enum class Kind : uint8_t { no_file, new_file, in_place };

  Kind kind = Kind::no_file;
  Path path = {};  // The path of a new file.

  static Destination file(const Path& output) { return {Kind::new_file, output}; }
  static Destination in_place() { return {Kind::in_place}; }
};

/// The target that an operation changes or loads, locked as its destination needs.
struct OpenTarget {
  std::variant<Archive, Checkpoint> content;
  Destination destination;
  /// The file that an update in place writes: the archive, or the checkpoint's leading file.
  std::optional<File> writable = {};

  const Target& weights() const;
  const Archive& archive() const { return std::get<Archive>(content); }
};

/// Opens a target. Unless nothing is to be written, an interrupted update is recovered first. `key` chooses within a
/// `torch.save` file.
OpenTarget open_target(Operation& operation, Location& location, const Destination& destination,
                       const std::string& key = {});
/// Like `open_target`, for a command that needs a graph.
OpenTarget open_archive_target(Operation& operation, Location& location, const Destination& destination);
/// Opens a target of which only the names, shapes and dtypes are wanted.
OpenTarget open_model(Operation& operation, Location& location);

/// Waits for a running update, and holds the next one off. It does not yet read the version.
Checkpoint open_checkpoint_to_read(Operation& operation, Location& location, const std::string& key);

// The next functions wait for a running update, and hold the next update off until the operation ends.
Container open_container(Operation& operation, Location& location, CrcAudit* audit);
Archive open_archive(Operation& operation, Location& location);
std::optional<Archive> open_if_archive(Operation& operation, Location& location);

}  // namespace pt2kit
