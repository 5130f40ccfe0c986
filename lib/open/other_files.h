#pragma once

#include <functional>
#include "lib/open/checkpoint_target.h"

namespace pt2kit {

/// The files in a checkpoint's folder besides its shards and pt2kit's own files, by name below the folder, in order.
struct OtherFiles {
  std::vector<Path> folders;
  std::vector<Path> files;
  std::vector<std::string> left_out;  // These files record where the old files came from.
};

/// Lists the other files, passing over the files and folders whose names `skips` chooses.
OtherFiles list_other_files(const InputFiles& inputs, const Checkpoint& checkpoint,
                            const std::function<bool(const Path&)>& skips);

}  // namespace pt2kit
