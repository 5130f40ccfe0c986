#pragma once

#include "formats/io/bytes.h"
#include "formats/support/job.h"

namespace pt2kit {

uint32_t extend_crc(uint32_t crc, ConstByteSpan data);
inline uint32_t crc_of(ConstByteSpan data) { return extend_crc(0, data); }
/// Computes a CRC, reading on all threads.
uint32_t crc_of(const ByteSource& bytes, const Job& job);
/// The CRC of two runs of bytes, one after the other.
uint32_t crc_concat(uint32_t first, uint32_t second, uint64_t second_size);
/// The CRC of a whole after `before` became `after` in it. Damage elsewhere in the whole still shows.
uint32_t crc_after_change(uint32_t whole, ConstByteSpan before, ConstByteSpan after, uint64_t bytes_following);

[[noreturn]] void fail_crc(std::string_view name);

}  // namespace pt2kit
