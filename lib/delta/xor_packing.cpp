#include "lib/delta/xor_packing.h"

#include "formats/checkpoint/xor_delta.h"
#include "formats/io/buffer.h"
#include "formats/io/file.h"
#include "formats/packed/chunk_difference.h"
#include "lib/plan/planned_values.h"

namespace pt2kit {
namespace {

class XorPacker {
 public:
  XorPacker(const TensorSet& delta, bool is_reversed, uint64_t most_bytes, const Job& job)
      : payloads(scratch_bytes(delta.name, most_bytes)), delta_(delta), is_reversed_(is_reversed), job_(job) {}

  /// Several threads may pack tensors at once.
  PackedTensor pack(const NamedTensor& frame, const Tensor& base) {
    const auto expected = delta_.metadata.find(frame.name);
    if (expected == delta_.metadata.end()) fail_invalid("it has no checksum");
    if (!frame.unreadable.empty() || frame.tensor.dtype != DType::uint8) fail_invalid("it is not a frame of bytes");
    XorStream stream(frame.tensor);
    XorChecksum checksum(delta_);
    PackedTensor packed{frame.name, base.dtype, base.shape};
    for (const Range range : cut({0, base.count()}, kChunkElements)) {
      job_.check_cancelled();
      const Buffer before(bytes_of(range.count, base.dtype));
      const Buffer after(before.size());
      base.read(range, before.data());
      std::memcpy(after.data(), before.data(), after.size());
      if (!stream.apply(after.span())) fail_size(base);
      checksum.add(is_reversed_ ? before.span() : after.span());
      packed.chunks.push_back(pack_chunk(base, range, before.span(), after.span()));
    }
    if (!stream.is_at_end()) fail_size(base);
    if (checksum.text() != expected->second)
      fail_wrong_base("it fails its checksum, so the delta is for other weights, was applied before, or is damaged");
    return packed;
  }

  const std::shared_ptr<WritableBytes> payloads;

 private:
  PackedChunk pack_chunk(const Tensor& base, Range range, ConstByteSpan before, ConstByteSpan after) {
    ChunkDifference difference(base.dtype, range);
    difference.add(range, before.data(), after.data());
    const CodedChunk coded = difference.encode(row_length_of(base.shape));
    PackedChunk chunk{.index = range.first / kChunkElements,
                      .changed = coded.changed,
                      .base_hash = hash_of(before),
                      .result_hash = hash_of(after)};
    if (coded.changed == 0) return chunk;
    chunk.payloads.push_back(
        {coded.mode, static_cast<uint32_t>(coded.payload.size()), used_.fetch_add(coded.payload.size())});
    payloads->write(chunk.payloads[0].offset, as_bytes(coded.payload));
    return chunk;
  }

  [[noreturn]] static void fail_size(const Tensor& base) {
    fail_wrong_base("it does not have the size of {} {}, so it is for another dtype or is cut off", name_of(base.dtype),
                    shape_text(base.shape));
  }

  const TensorSet& delta_;
  bool is_reversed_;
  const Job& job_;
  std::atomic<uint64_t> used_ = 0;
};

}  // namespace

void pack_xor_delta(DeltaFile& delta, const Plan& plan, const NameMatcher& matcher, bool is_reversed, Job& job) {
  std::vector<std::string> names;
  for (const NamedTensor& item : delta.set.tensors) names.push_back(item.name);
  const std::vector<NameMatch> matches = matcher.match_quietly(names);
  PlannedValues planned(plan);
  std::vector<std::pair<NamedTensor, Tensor>> matched;
  std::vector<NamedTensor> others;
  uint64_t most_bytes = 0;
  for (size_t i = 0; i < matches.size(); ++i) {
    const auto& id = matches[i].id;
    if (id && !plan.result().at(*id).views.empty()) {
      most_bytes += 2 * matched.emplace_back(delta.set.tensors[i], planned.of(*id)).second.byte_count() + 1024;
    } else {
      others.push_back(delta.set.tensors[i]);
    }
  }
  XorPacker packer(delta.set, is_reversed, most_bytes, job);
  delta.packed = std::make_shared<PackedDelta>(PackedDelta{packer.payloads, std::vector<PackedTensor>(matched.size())});
  job.for_each(matched.size(), [&](size_t i) {
    const NamedTensor& frame = matched[i].first;
    delta.packed->tensors[i] = in_context(delta.set.name + ": " + printable(frame.name),
                                          [&] { return packer.pack(frame, matched[i].second); });
  });
  delta.set.tensors = std::move(others);
}

}  // namespace pt2kit
