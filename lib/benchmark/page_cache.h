#pragma once

#include <vector>

#include "formats/io/file.h"

namespace pt2kit {

/// The regular files at or below some paths, largest first.
std::vector<Path> files_below(const std::vector<Path>& paths);
void drop_from_cache(const std::vector<Path>& files);

}  // namespace pt2kit
