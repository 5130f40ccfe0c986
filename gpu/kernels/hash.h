#pragma once

// 64-bit XXH3 with no seed, computed by one block. It is `hash_of`, for bytes that stay on the device.

#include "gpu/kernels/patched_bytes.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not usable in device code.
namespace pt2kit {

/// The bytes that XXH3 mixes its input with.
struct HashSecret {
  static constexpr uint32_t kWords = 24;
  uint64_t words[kWords];
};

/// The standard secret, from xxHash's library.
const HashSecret& hash_secret();

/// XXH3 reads long inputs in pages of 16 stripes, each stripe 8 lanes of 64 bits. A page adds to 8 accumulators, which
/// are then scrambled. The sums of different pages do not depend on each other, so the threads find them together, and
/// only the short chain of scrambles runs in order. This lives in shared memory.
class BlockHasher {
 public:
  /// Call it once, before the first hash.
  template <typename Block>
  PT2KIT_HOST_DEVICE void start(const Block& block, const HashSecret& secret) {
    block.each([&](uint32_t thread) {
      if (thread < HashSecret::kWords) secret_[thread] = secret.words[thread];
    });
  }

  /// Hashes at least one byte. Every thread gets the result, and must run `each` before the next call.
  template <typename Block>
  PT2KIT_HOST_DEVICE uint64_t hash(const Block& block, const PatchedBytes& data, uint32_t size) {
    const uint32_t pages = size > kLongestShort ? (size - 1) / kPageBytes + 1 : 0;
    for (uint32_t first = 0; first < pages; first += kPagesAtOnce) {
      block.each([&](uint32_t thread) {
        if (first + thread / kPairs < pages) sum_page(data, size, first + thread / kPairs, thread % kPairs);
      });
      block.each([&](uint32_t thread) {
        if (thread < kLanes) chain_pages(first, pages, thread);
      });
    }
    block.each([&](uint32_t thread) {
      if (thread == 0)
        result_ = pages > 0 ? finish_long(size) : size > 16 ? hash_short(data, size) : hash_tiny(data, size);
    });
    return result_;
  }

 private:
  static constexpr uint32_t kLongestShort = 240;
  static constexpr uint32_t kLanes = 8;
  static constexpr uint32_t kPairs = kLanes / 2;  // A thread takes two lanes, which add to each other.
  static constexpr uint32_t kStripeBytes = 64;
  static constexpr uint32_t kPageStripes = 16;
  static constexpr uint32_t kPageBytes = kPageStripes * kStripeBytes;
  static constexpr uint32_t kPagesAtOnce = kBlockThreads / kPairs;
  static constexpr uint64_t kPrime1 = 0x9e3779b185ebca87;
  static constexpr uint64_t kPrime2 = 0xc2b2ae3d27d4eb4f;
  static constexpr uint64_t kPrime3 = 0x165667b19e3779f9;
  static constexpr uint64_t kSmallPrime1 = 0x9e3779b1;

  PT2KIT_HOST_DEVICE static uint64_t first_accumulator(uint32_t lane) {
    switch (lane) {
      case 0: return 0xc2b2ae3d;
      case 1: return kPrime1;
      case 2: return kPrime2;
      case 3: return kPrime3;
      case 4: return 0x85ebca77c2b2ae63;
      case 5: return 0x85ebca77;
      case 6: return 0x27d4eb2f165667c5;
      default: return kSmallPrime1;
    }
  }

  PT2KIT_HOST_DEVICE uint64_t key(uint32_t offset, uint32_t bytes = 8) const {
    return read_unaligned(reinterpret_cast<const std::byte*>(secret_) + offset, bytes);
  }

  PT2KIT_HOST_DEVICE static uint64_t folded_product(uint64_t a, uint64_t b) {
#ifdef __CUDA_ARCH__
    return a * b ^ __umul64hi(a, b);
#else
    return a * b ^ static_cast<uint64_t>(static_cast<__uint128_t>(a) * b >> 64);
#endif
  }

  PT2KIT_HOST_DEVICE static uint64_t fold_down(uint64_t word, uint32_t bits) { return word ^ word >> bits; }
  PT2KIT_HOST_DEVICE static uint64_t rotated(uint64_t word, uint32_t bits) {
    return word << bits | word >> (64 - bits);
  }
  PT2KIT_HOST_DEVICE static uint64_t avalanche(uint64_t word) {
    return fold_down(fold_down(word, 37) * 0x165667919e3779f9, 32);
  }
  PT2KIT_HOST_DEVICE static uint64_t halves_product(uint64_t word) { return (word & 0xffffffff) * (word >> 32); }

  PT2KIT_HOST_DEVICE void sum_page(const PatchedBytes& data, uint32_t size, uint32_t page, uint32_t pair) {
    uint64_t even = 0;
    uint64_t odd = 0;
    const auto add = [&](uint64_t even_word, uint64_t odd_word, uint64_t even_key, uint64_t odd_key) {
      even += odd_word + halves_product(even_word ^ even_key);
      odd += even_word + halves_product(odd_word ^ odd_key);
    };
    const uint32_t lane = 2 * pair;
    const uint32_t first = page * kPageBytes + lane * 8;
    const uint32_t stripes = (size - 1 - page * kPageBytes) / kStripeBytes;
    if (stripes >= kPageStripes && data.count == 0 && is_aligned(data.data)) {
      PT2KIT_UNROLL
      for (uint32_t i = 0; i < kPageStripes; ++i) {
        const auto words = *reinterpret_cast<const Group<uint64_t>*>(data.data + first + i * kStripeBytes);
        add(words.at(0), words.at(1), secret_[i + lane], secret_[i + lane + 1]);
      }
    } else {
      uint32_t next = data.seek(first);
      PT2KIT_DO_NOT_UNROLL
      for (uint32_t i = 0; i < stripes && i < kPageStripes; ++i) {
        const uint64_t even_word = data.read_on(first + i * kStripeBytes, next);
        add(even_word, data.read_on(first + i * kStripeBytes + 8, next), secret_[i + lane], secret_[i + lane + 1]);
      }
    }
    if (stripes < kPageStripes) {  // The last stripe ends with the input, and may overlap the one before it.
      const uint32_t last = size - kStripeBytes + lane * 8;
      add(data.read(last), data.read(last + 8), key(121 + lane * 8), key(129 + lane * 8));
    }
    sums_[page % kPagesAtOnce][lane] = even;
    sums_[page % kPagesAtOnce][lane + 1] = odd;
  }

  PT2KIT_HOST_DEVICE void chain_pages(uint32_t first, uint32_t pages, uint32_t lane) {
    const uint64_t scrambler = secret_[kPageStripes + lane];
    uint64_t total = first == 0 ? first_accumulator(lane) : accumulators_[lane];
    for (uint32_t i = 0; i < kPagesAtOnce && first + i < pages; ++i) {
      total += sums_[i][lane];
      if (first + i + 1 < pages) total = (fold_down(total, 47) ^ scrambler) * kSmallPrime1;
    }
    accumulators_[lane] = total;
  }

  /// Mixes the 16 bytes at `at` with the secret from `offset`.
  PT2KIT_HOST_DEVICE uint64_t mixed(const PatchedBytes& data, uint32_t at, uint32_t offset) const {
    return folded_product(data.read(at) ^ key(offset), data.read(at + 8) ^ key(offset + 8));
  }

  PT2KIT_HOST_DEVICE uint64_t finish_long(uint32_t size) const {
    uint64_t total = size * kPrime1;
    PT2KIT_DO_NOT_UNROLL
    for (uint32_t at = 0; at < kStripeBytes; at += 16)
      total += folded_product(accumulators_[at / 8] ^ key(11 + at), accumulators_[at / 8 + 1] ^ key(19 + at));
    return avalanche(total);
  }

  /// Hashes 17 to 240 bytes.
  PT2KIT_HOST_DEVICE uint64_t hash_short(const PatchedBytes& data, uint32_t size) const {
    uint64_t total = size * kPrime1;
    if (size <= 128) {
      PT2KIT_DO_NOT_UNROLL
      for (uint32_t at = 0; 2 * at < size; at += 16)
        total += mixed(data, at, 2 * at) + mixed(data, size - 16 - at, 2 * at + 16);
      return avalanche(total);
    }
    PT2KIT_DO_NOT_UNROLL
    for (uint32_t at = 0; at + 16 <= size; at += 16) {
      total += mixed(data, at, at < 128 ? at : at - 125);
      if (at + 16 == 128) total = avalanche(total);
    }
    return avalanche(total + mixed(data, size - 16, 119));
  }

  /// Hashes 1 to 16 bytes.
  PT2KIT_HOST_DEVICE uint64_t hash_tiny(const PatchedBytes& data, uint32_t size) const {
    if (size > 8) {
      const uint64_t head = data.read(0) ^ key(24) ^ key(32);
      const uint64_t tail = data.read(size - 8) ^ key(40) ^ key(48);
      uint64_t reversed = 0;
      for (uint32_t i = 0; i < 8; ++i) reversed = reversed << 8 | (head >> (8 * i) & 0xff);
      return avalanche(size + reversed + tail + folded_product(head, tail));
    }
    if (size >= 4) {
      constexpr uint64_t kFactor = 0x9fb21c651e98df25;
      const uint64_t word = (data.read(0, 4) << 32 | data.read(size - 4, 4)) ^ key(8) ^ key(16);
      const uint64_t spread = (word ^ rotated(word, 49) ^ rotated(word, 24)) * kFactor;
      return fold_down((spread ^ ((spread >> 35) + size)) * kFactor, 28);
    }
    const uint64_t word = data.read(size / 2, 1) << 24 | data.read(0, 1) << 16 | size << 8 | data.read(size - 1, 1);
    return fold_down(fold_down(fold_down(word ^ key(0, 4) ^ key(4, 4), 33) * kPrime2, 29) * kPrime3, 32);
  }

  uint64_t secret_[HashSecret::kWords];
  uint64_t sums_[kPagesAtOnce][kLanes];
  uint64_t accumulators_[kLanes];
  uint64_t result_;
};

/// Each block hashes one piece of some bytes.
struct HashKernel {
  using Shared = BlockHasher;
  static constexpr uint32_t kPieceBytes = 128 << 10;

  const std::byte* data;
  uint32_t size;
  uint64_t* hashes;
  HashSecret secret;

  template <typename Block>
  PT2KIT_HOST_DEVICE void run(const Block& block, Shared& hasher) const {
    const uint32_t first = block.index * kPieceBytes;
    hasher.start(block, secret);
    const uint64_t hash = hasher.hash(block, {data + first}, size - first < kPieceBytes ? size - first : kPieceBytes);
    block.each([&](uint32_t thread) {
      if (thread == 0) hashes[block.index] = hash;
    });
  }
};

}  // namespace pt2kit
// NOLINTEND(modernize-avoid-c-arrays)
