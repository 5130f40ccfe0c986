#include "gpu/difference_code.h"

#include "formats/packed/bit_stream.h"

namespace pt2kit {
namespace {

uint64_t read_number(BitReader& bits) {
  const auto zeros = static_cast<unsigned>(std::min<uint64_t>(bits.get_rice(0), 6));
  const auto low_bits = static_cast<unsigned>(std::min<uint64_t>((uint64_t{1} << zeros | bits.get(zeros)) - 1, 63));
  const uint64_t low = bits.get(std::min(low_bits, 32U));
  return uint64_t{1} << low_bits | bits.get(low_bits - std::min(low_bits, 32U)) << 32 | low;
}

}  // namespace

ComparedChunk read_difference(DType word, const DifferenceKernel::Result& result, const std::byte* code) {
  const size_t width = size_of(word);
  ComparedChunk chunk{result.before_hash, result.after_hash};
  const auto add = [&](uint64_t position, uint64_t step) {
    chunk.changes.positions.push_back(static_cast<uint32_t>(position));
    const auto* const bytes = reinterpret_cast<const std::byte*>(&step);
    chunk.changes.steps.insert(chunk.changes.steps.end(), bytes, bytes + width);
  };
  if (result.is_plain != 0) {
    for (size_t i = 0; i < result.bytes / width; ++i) {
      if (const uint64_t step = load_element(code, i, width); step != 0) add(i, step);
    }
    return chunk;
  }
  BitReader bits({reinterpret_cast<const char*>(code), result.bytes});
  for (uint64_t i = 0, next = 0; i < result.changed; ++i) {
    next += read_number(bits);
    add(next - 1, read_number(bits));
  }
  return chunk;
}

}  // namespace pt2kit
