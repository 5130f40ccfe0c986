#pragma once

#include "formats/pt2/archive.h"
#include "lib/open/operation.h"

namespace pt2kit {

/// Where a changed target goes.
struct Destination {
  enum class Kind : uint8_t { no_file, new_file, in_place };

  Kind kind = Kind::no_file;
  Path path = {};  // Of a new file.

  static Destination file(const Path& output) { return {Kind::new_file, output}; }
  static Destination in_place() { return {Kind::in_place}; }
};

/// An archive that an operation changes, locked as its destination needs.
struct OpenTarget {
  Archive archive;
  Destination destination;
  std::optional<File> writable = {};  // For an update in place.
};

/// Unless nothing is to be written, an interrupted update is rolled back first.
OpenTarget open_target(Operation& operation, const Path& path, const Destination& destination);

// These wait for a running update, and hold the next one off until the operation ends.
Container open_container(Operation& operation, const Path& path);
Archive open_archive(Operation& operation, const Path& path);
std::optional<Archive> open_if_archive(Operation& operation, const Path& path);

}  // namespace pt2kit
