#pragma once

#include "formats/io/buffer.h"
#include "gpu/stream.h"

namespace pt2kit {

/// Does each piece of work at once, in the calling thread.
class HostStream final : public Stream {
 public:
  std::byte* scratch() override;
  std::byte* lend(size_t size, const Producer& produce) override;
  void write(std::byte* to, size_t /*size*/, const Producer& produce) override { produce(to); }
  void write_verified(std::byte* to, size_t /*size*/, const Producer& produce) override { produce(to); }
  void write_cast(std::byte* to, const Tensor& source, Range range, DType dtype,
                  const Report<CastTally>& report) override;
  void move(const Move& move, Direction direction) override;
  void take_steps(DType word, std::span<const ChunkSteps> chunks, const Report<StepTally>& report) override;
  void step_words(DType word, const Move& steps, int64_t position_shift, const Report<StepTally>& report) override;
  void checksum(const Move& move, Summed summed, const Report<MemoryChecksum>& report) override;
  void merge(DType dtype, const LowRankMerge& merge, const Report<MergeTally>& report) override;
  void measure(DType word, const Move& move, const Report<Distance>& report) override;
  std::vector<ComparedChunk> compare(DType dtype, const std::byte* before, const std::byte* after, int64_t count,
                                     std::byte* room) override;
  void read(const std::byte* from, ByteSpan out) override { std::memcpy(out.data(), from, out.size()); }
  void wait() override {}

 private:
  std::optional<Buffer> scratch_;
  std::optional<Buffer> lent_;
};

}  // namespace pt2kit
