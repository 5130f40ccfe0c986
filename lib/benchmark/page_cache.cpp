#include "lib/benchmark/page_cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

namespace pt2kit {

void drop_from_cache(const std::vector<Path>& files) {
  for (const Path& path : files) {
    const File file = File::open(path, O_RDONLY);
    fdatasync(file.descriptor());  // Dirty pages would stay in the cache.
    posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
  }
}

}  // namespace pt2kit
