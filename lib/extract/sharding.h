#pragma once

#include "formats/target/target.h"
#include "lib/open/source.h"
#include "pt2kit/shard.h"

namespace pt2kit {

constexpr std::string_view kPartialReadNote =
    "a rank reads only its part of each entry, so no CRC was checked; 'pt2 verify' checks them";

/// Whether the options ask for a shard. Fails if they name tables and no ranks.
bool asks_for_shard(const Shard& shard);

/// This rank's rows of a table.
Range shard_rows(const Shard& shard, int64_t rows);

/// The names of the tensors to shard, with every name that is tied to one. Fails if there is none. Without an archive
/// the globs must choose them.
std::set<std::string> choose_tables(const Shard& shard, const TensorSet& set, const Target* target);

/// A fingerprint that is equal on all ranks that split the same weights in the same way. A zip's CRCs stand for its
/// values. For any other source, a rank can afford to read only a sample of each table.
std::string source_fingerprint(const Source& source, const std::set<std::string>& tables, const Shard& shard);

}  // namespace pt2kit
