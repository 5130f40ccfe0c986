#pragma once

#include <functional>
#include "lib/open/checkpoint_target.h"

namespace pt2kit {

/// What a checkpoint's folder holds besides its shards and our own files, by name below it, in order.
struct OtherFiles {
  std::vector<Path> folders;
  std::vector<Path> files;
  std::vector<std::string> left_out;  // These record where the old files came from.
};

/// It passes over the files and folders that `skips` chooses by their names.
OtherFiles list_other_files(const InputFiles& inputs, const Checkpoint& checkpoint,
                            const std::function<bool(const Path&)>& skips);

}  // namespace pt2kit
