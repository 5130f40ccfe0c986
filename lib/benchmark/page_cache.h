#pragma once

#include <vector>

#include "formats/io/file.h"

namespace pt2kit {

void drop_from_cache(const std::vector<Path>& files);

}  // namespace pt2kit
