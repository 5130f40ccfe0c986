#include "formats/io/patched_bytes.h"

#include <algorithm>

#include "formats/io/buffer.h"

namespace pt2kit {
namespace {

/// Original bytes up to a patch, then its text.
struct Stretch {
  uint64_t from;  // The offset in the original bytes.
  uint64_t to;    // In the result.
  BytePatch patch;

  uint64_t kept() const { return patch.offset - from; }
  uint64_t end() const { return to + kept() + patch.text->size(); }
  uint64_t origin_of(uint64_t position) const { return from + std::min(position - to, kept()); }
};

class PatchedBytes final : public ByteSource {
 public:
  PatchedBytes(Bytes original, std::vector<Stretch> stretches)
      : ByteSource(original->name(), stretches.back().end()),
        original_(std::move(original)),
        stretches_(std::move(stretches)) {}

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    const uint64_t end = offset + out.size();
    const auto first = std::ranges::upper_bound(stretches_, offset, {}, &Stretch::end);
    const auto last = std::ranges::lower_bound(stretches_, end, {}, &Stretch::end);
    // The original is read once for all stretches, since patches may lie a few bytes apart.
    const uint64_t origin = first->origin_of(offset);
    const Buffer old(last->origin_of(end) - origin);
    original_->read(origin, old.span());
    for (auto stretch = first; stretch <= last; ++stretch) {
      const uint64_t begin = std::max(offset, stretch->to);
      const uint64_t text_at = stretch->to + stretch->kept();
      if (begin < text_at)
        std::memcpy(&out[begin - offset], old.data() + (stretch->origin_of(begin) - origin),
                    std::min(end, text_at) - begin);
      if (const uint64_t at = std::max(begin, text_at); at < std::min(end, stretch->end()))
        std::memcpy(&out[at - offset], stretch->patch.text->data() + (at - text_at),
                    std::min(end, stretch->end()) - at);
    }
  }

  Bytes original_;
  std::vector<Stretch> stretches_;
};

}  // namespace

Bytes patched_bytes(Bytes original, std::vector<BytePatch> patches) {
  std::ranges::sort(patches, {}, &BytePatch::offset);
  patches.push_back({original->size(), 0, std::make_shared<std::string>()});
  std::vector<Stretch> stretches;
  for (BytePatch& patch : patches) {
    const Stretch* last = stretches.empty() ? nullptr : &stretches.back();
    stretches.push_back({last != nullptr ? last->patch.offset + last->patch.size : 0, last != nullptr ? last->end() : 0,
                         std::move(patch)});
  }
  return std::make_shared<PatchedBytes>(std::move(original), std::move(stretches));
}

}  // namespace pt2kit
