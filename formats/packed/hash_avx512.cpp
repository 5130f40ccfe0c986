#include "formats/packed/hash_targets.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t pt2kit::hash_with_avx512(const void* data, size_t size) { return XXH3_64bits(data, size); }
