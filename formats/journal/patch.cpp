#include "formats/journal/patch.h"

#include <utility>
#include "formats/io/buffer.h"
#include "formats/numeric/element.h"
#include "formats/numeric/vector_kernels.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

using Gap = uint16_t;
constexpr uint64_t kLongestGapBytes = 32 << 10;
constexpr uint64_t kLongestSpanBytes = 16 << 20;

std::string_view text_of(ConstByteSpan bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

std::string listed_patch(const std::byte* values, std::span<const uint32_t> positions, size_t width) {
  std::string patch(1 + positions.size() * (sizeof(Gap) + width), static_cast<char>(width));
  with_word(width, [&]<typename T>(T) {
    char* out = patch.data() + 1;
    uint32_t last = positions.front();
    for (const uint32_t position : positions) {
      const auto gap = static_cast<Gap>(position - std::exchange(last, position));
      std::memcpy(out, &gap, sizeof(Gap));
      std::memcpy(out + sizeof(Gap), values + position * sizeof(T), sizeof(T));
      out += sizeof(Gap) + sizeof(T);
    }
  });
  return patch;
}

}  // namespace

std::vector<SpanChange> changes_between(ConstByteSpan before, ConstByteSpan after, size_t width) {
  const size_t count = before.size() / width;
  const Buffer room((count + kDifferencesSlack) * sizeof(uint32_t));
  const std::span<const uint32_t> positions(
      room.as<uint32_t>(),
      vector_kernels().find_differences(width, before.data(), after.data(), count, room.as<uint32_t>()));
  const auto is_far = [longest = kLongestGapBytes / width](uint32_t a, uint32_t b) { return b - a > longest; };
  std::vector<SpanChange> changes;
  for (auto first = positions.begin(); first != positions.end();) {
    const auto last = std::min(std::adjacent_find(first, positions.end(), is_far), positions.end() - 1);
    const std::span<const uint32_t> run(first, last + 1);
    const uint64_t offset = *first * width;
    const uint64_t size = (*last + 1) * width - offset;
    const auto patch_of = [&](ConstByteSpan values) {
      return run.size() * (sizeof(Gap) + width) < size ? listed_patch(values.data(), run, width)
                                                       : plain_patch(text_of(values.subspan(offset, size)));
    };
    changes.push_back({.offset = offset, .size = size, .undo = patch_of(before), .redo = patch_of(after)});
    first = last + 1;
  }
  return changes;
}

std::string plain_patch(std::string_view bytes) { return std::string(1, '\0').append(bytes); }

uint64_t span_of(std::string_view patch) {
  if (patch.starts_with('\0')) return patch.size() - 1;
  const size_t width = patch.empty() ? 0 : static_cast<uint8_t>(patch[0]);
  if (!std::has_single_bit(width) || width > 8 || (patch.size() - 1) % (sizeof(Gap) + width) != 0)
    fail_damaged("a patch is malformed");
  uint64_t words = 1;
  for (size_t at = 1; at < patch.size(); at += sizeof(Gap) + width) words += load<Gap>(&patch[at]);
  if (words * width > kLongestSpanBytes) fail_damaged("a patch is too long");
  return words * width;
}

void write_patch(const File& file, uint64_t offset, std::string_view patch) {
  if (patch.starts_with('\0')) return file.write(offset, as_bytes(patch.substr(1)));
  const Buffer span(span_of(patch));
  file.read(offset, span.span());
  with_word(static_cast<uint8_t>(patch[0]), [&]<typename T>(T) {
    std::byte* address = span.data();
    for (const char* in = patch.data() + 1; in != patch.data() + patch.size(); in += sizeof(Gap) + sizeof(T)) {
      address += load<Gap>(in) * sizeof(T);
      std::memcpy(address, in + sizeof(Gap), sizeof(T));
    }
  });
  file.write(offset, span.span());
}

}  // namespace pt2kit
