#pragma once

#include "formats/io/file_tree.h"
#include "formats/store/store.h"

namespace pt2kit {

/// A store's objects as files. Where there are no listings, only `place` itself can be a folder, and it holds those of
/// the usual files of a checkpoint that are there.
std::shared_ptr<FileTree> tree_around(const Place& place, std::shared_ptr<Transfers> transfers);

}  // namespace pt2kit
