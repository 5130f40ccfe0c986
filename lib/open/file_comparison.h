#pragma once

#include "formats/checkpoint/config_changes.h"
#include "formats/io/bytes.h"

namespace pt2kit {

/// Whether a file of a model's folder is JSON that is compared by its settings.
bool is_settings_file(const std::string& name);

bool have_same_bytes(const ByteSource& a, const ByteSource& b);

/// How two versions of a file differ. Nothing if they differ at most in bookkeeping, or in defaults that only a newer
/// library writes out. A file that has no settings differs with no change listed.
std::optional<ConfigChanges> compare_files(const std::string& name, const ByteSource& before, const ByteSource& after);

/// Whether a config is that of another class than `own`, as a base model's or a tower's is. Such a config says nothing
/// of the weights that only the target has.
bool is_of_other_class(const ByteSource& own, const ByteSource& given);

/// The content that a target's file takes from a source's. That is `present` itself if only bookkeeping differs, and a
/// config keeps the target's dtype and quantization. Null stands for no file.
Bytes file_for_target(const std::string& name, const Bytes& present, const Bytes& given);

}  // namespace pt2kit
