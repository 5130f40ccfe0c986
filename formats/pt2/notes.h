#pragma once

#include "formats/pt2/archive.h"

namespace pt2kit {

/// PyTorch ignores it, and it is outside `extra/` so that users' extra files stay theirs alone.
inline const std::string kNotesEntry = "pt2kit/notes.json";

Notes read_notes(const Container& container);

/// The entry's content, with any keys that the archive's present notes have and we do not know. It is padded to a
/// fixed size, so that an in-place update can overwrite it.
std::string notes_text(const Container& container, const Notes& notes);

}  // namespace pt2kit
