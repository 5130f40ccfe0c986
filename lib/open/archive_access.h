#pragma once

// Opens archives under the locks that keep an in-place update apart from readers and from other writers. A lock is
// held for as long as anything refers to the archive's bytes.

#include "formats/pt2/archive.h"
#include "pt2kit/changes.h"

namespace pt2kit {

/// Waits for a running update, and refuses an archive that an interrupted one left behind.
Container open_to_read(const Path& path, CrcAudit* audit, const Job& job);

/// Like `open_to_read`, but gives nothing if `path` is not an archive.
std::optional<Archive> open_if_archive_to_read(const Path& path, CrcAudit* audit, const Job& job);

/// Rolls an interrupted update back first. If `output` is the archive itself, no other writer runs meanwhile.
Archive open_to_rewrite(const Path& path, const Path& output, CrcAudit& audit, const Job& job, ChangeReport& report);

/// The file, open for writing, locked against everyone, and with any interrupted update rolled back.
File open_to_update(const Path& path, const Job& job, ChangeReport& report);

}  // namespace pt2kit
