#pragma once

#include <string>
#include <vector>
#include "formats/io/file.h"

namespace pt2kit {

// A patch gives new bytes for a span of a file: all of them, or a list of words. man/pt2-formats.5.md has its layout.

/// A span in which some bytes change, and the patches that take it each way.
struct SpanChange {
  uint64_t offset = 0;
  uint64_t size = 0;
  std::string undo;
  std::string redo;
};

/// Compares words of 1, 2, 4 or 8 bytes. The spans ascend, and leave out every long run that stays the same.
std::vector<SpanChange> changes_between(ConstByteSpan before, ConstByteSpan after, size_t width);
std::string plain_patch(std::string_view bytes);
/// The size of a patch's span. Fails if it is malformed.
uint64_t span_of(std::string_view patch);
void write_patch(const File& file, uint64_t offset, std::string_view patch);

}  // namespace pt2kit
