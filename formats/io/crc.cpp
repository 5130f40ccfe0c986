#include "formats/io/crc.h"

#include <isa-l/crc.h>
#include <zlib.h>
#include "formats/support/fail.h"

namespace pt2kit {

uint32_t extend_crc(uint32_t crc, ConstByteSpan data) {
  return crc32_gzip_refl(crc, reinterpret_cast<const unsigned char*>(data.data()), data.size());
}

uint32_t crc_concat(uint32_t first, uint32_t second, uint64_t second_size) {
  return static_cast<uint32_t>(crc32_combine(first, second, static_cast<z_off_t>(second_size)));
}

uint32_t crc_after_change(uint32_t whole, ConstByteSpan before, ConstByteSpan after, uint64_t bytes_following) {
  return whole ^ crc_concat(crc_of(before) ^ crc_of(after), 0, bytes_following);
}

void fail_crc(std::string_view name) {
  fail_damaged("{}: damaged: the bytes do not match their CRC; fetch or export the file again", name);
}

}  // namespace pt2kit
