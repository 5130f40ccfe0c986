#pragma once

#include <cstddef>
#include <cstdint>

namespace pt2kit {

// XXH3, compiled for the wider vectors of x86-64. Not every build of libxxhash has its own dispatch.

uint64_t hash_with_avx2(const void* data, size_t size);
uint64_t hash_with_avx512(const void* data, size_t size);

}  // namespace pt2kit
