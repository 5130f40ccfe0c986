#pragma once

#include "formats/io/file_tree.h"
#include "formats/store/store.h"

namespace pt2kit {

/// A store's objects as files. If the store has no listings, only `address` itself can be a folder, and it lists the
/// usual files of a checkpoint that exist.
std::shared_ptr<FileTree> tree_around(const StoreAddress& address, std::shared_ptr<Transfers> transfers);

}  // namespace pt2kit
