#pragma once

#include "formats/io/bytes.h"

namespace pt2kit {

/// The first bytes of a file: enough to tell its kind.
std::string file_start(const ByteSource& file);

/// Whether text begins with an object, after any byte order mark and white space, in UTF-8 or UTF-16.
bool looks_like_json(std::string_view start);

/// Where JSON begins in a text, after any byte order mark. Fails if the text is UTF-16.
size_t json_start(std::string_view text);

/// Refuses a file that is not `expected`, and says what it seems to be instead.
[[noreturn]] void fail_wrong_kind(const ByteSource& file, std::string_view expected);

}  // namespace pt2kit
