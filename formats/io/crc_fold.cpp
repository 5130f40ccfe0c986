#include "formats/io/crc_fold.h"

#include <libdeflate.h>

#include <array>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace pt2kit {

#ifdef __x86_64__
namespace {

constexpr size_t kFoldLanes = 8;

/// x^power modulo the CRC's polynomial, in the reflected form that a carry-less multiplication needs.
constexpr int64_t fold_factor(size_t power) {
  uint32_t remainder = 0x80000000;
  for (size_t i = 0; i < power; ++i) remainder = remainder >> 1 ^ ((remainder & 1) != 0 ? 0xedb88320 : 0);
  return int64_t{remainder} << 1;
}

/// The two factors that move 128 bits on by one block, for each 128 bits of a vector.
template <size_t kVectorBytes>
constexpr auto kFoldFactors = [] {
  std::array<int64_t, kVectorBytes / sizeof(int64_t)> factors{};
  for (size_t i = 0; i < factors.size(); ++i) factors[i] = fold_factor(kFoldLanes * kVectorBytes * 8 + 32 - i % 2 * 64);
  return factors;
}();

// These fold whole blocks into one block with the same remainder, and leave the division to libdeflate. They cannot be
// one template, since a target attribute cannot depend on its argument.
// NOLINTBEGIN(modernize-avoid-c-arrays): as a template argument, a vector type would lose its alignment.
__attribute__((target("avx2,vpclmulqdq"))) uint32_t fold_256(uint32_t crc, const std::byte* data, size_t blocks) {
  const __m256i factors = _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(kFoldFactors<32>.data()));
  const auto* next = reinterpret_cast<const __m256i_u*>(data);
  __m256i lanes[kFoldLanes];
  for (__m256i& lane : lanes) lane = _mm256_loadu_si256(next++);
  lanes[0] ^= _mm256_set_epi64x(0, 0, 0, ~crc);
  while (--blocks > 0) {
#pragma GCC unroll 8
    for (__m256i& lane : lanes) {
      lane = _mm256_clmulepi64_epi128(lane, factors, 0x00) ^ _mm256_clmulepi64_epi128(lane, factors, 0x11) ^
             _mm256_loadu_si256(next++);
    }
  }
  return libdeflate_crc32(~0U, lanes, sizeof(lanes));
}

__attribute__((target("avx512f,vpclmulqdq"))) uint32_t fold_512(uint32_t crc, const std::byte* data, size_t blocks) {
  const __m512i factors = _mm512_loadu_si512(kFoldFactors<64>.data());
  const auto* next = reinterpret_cast<const __m512i_u*>(data);
  __m512i lanes[kFoldLanes];
  for (__m512i& lane : lanes) lane = _mm512_loadu_si512(next++);
  lanes[0] ^= _mm512_set_epi64(0, 0, 0, 0, 0, 0, 0, ~crc);
  while (--blocks > 0) {
#pragma GCC unroll 8
    for (__m512i& lane : lanes) {
      lane = _mm512_clmulepi64_epi128(lane, factors, 0x00) ^ _mm512_clmulepi64_epi128(lane, factors, 0x11) ^
             _mm512_loadu_si512(next++);
    }
  }
  return libdeflate_crc32(~0U, lanes, sizeof(lanes));
}
// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace
#endif

uint32_t extend_crc(uint32_t crc, ConstByteSpan data) {
#ifdef __x86_64__
  const auto fold = [&](const auto& fold_blocks, size_t block_bytes) {
    if (data.size() < 4 * block_bytes) return;
    crc = fold_blocks(crc, data.data(), data.size() / block_bytes);
    data = data.last(data.size() % block_bytes);
  };
  if (__builtin_cpu_supports("vpclmulqdq")) {
    if (__builtin_cpu_supports("avx512f")) fold(fold_512, kFoldLanes * sizeof(__m512i));
    if (__builtin_cpu_supports("avx2")) fold(fold_256, kFoldLanes * sizeof(__m256i));
  }
#endif
  return data.empty() ? crc : libdeflate_crc32(crc, data.data(), data.size());
}

}  // namespace pt2kit
