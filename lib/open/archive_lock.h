#pragma once

// The locks that keep an in-place update apart from readers and from other writers. A lock lasts as long as its file is
// open.

#include "lib/open/operation.h"

namespace pt2kit {

/// Who else may use an archive's file while it is open.
enum class Sharing : uint8_t {
  with_readers,
  with_nobody,
  unlocked,
};

/// Opens an archive once its lock is free, and refuses an archive that an interrupted update left behind.
File open_to_read(const Path& path, Sharing sharing, const Job& job);

/// The file, open for writing, locked against everyone, and with any interrupted update recovered.
File open_to_update(Operation& operation, const Path& path);

}  // namespace pt2kit
