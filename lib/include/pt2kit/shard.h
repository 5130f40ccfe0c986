#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace pt2kit {

/// One rank's share of the sharded tables: a block of ceil(rows / count) rows, as TorchRec and DTensor split them.
struct Shard {
  int64_t rank = 0;
  int64_t count = 0;  // The count is 0 for no sharding.
  /// Globs that choose the tables. Without globs, the tables are the weights that the graph looks embeddings up in.
  std::vector<std::string> tables;
};

}  // namespace pt2kit
