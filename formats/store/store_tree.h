#pragma once

#include "formats/io/file_tree.h"
#include "formats/store/store.h"

namespace pt2kit {

/// A store's objects as files. If the store has no listings, a folder lists those of `usual_files` that exist, and what
/// was found in it by name. Only `address` and the components of a pipeline there can then be folders.
std::shared_ptr<FileTree> tree_around(const StoreAddress& address, std::vector<std::string> usual_files,
                                      std::shared_ptr<Transfers> transfers);

}  // namespace pt2kit
