#pragma once

#include <functional>

#include "formats/numeric/distance.h"
#include "formats/numeric/low_rank.h"
#include "formats/packed/chunk_codec.h"
#include "formats/packed/steps.h"
#include "formats/tensor/tensor.h"
#include "gpu/kernels/checksum.h"

namespace pt2kit {

/// How two versions of one chunk differ.
struct ComparedChunk {
  uint64_t before_hash = 0;
  uint64_t after_hash = 0;
  DecodedChunk changes = {};  // Every change is listed with its position.
};

/// Work on a memory space that runs in order: at once on the host, and later on a GPU. One thread at a time has a
/// stream. Once the space has finished, other streams see the stream's writes, and its reports have been made.
class Stream {
 public:
  /// Fills a host buffer with the bytes to be written. It may read the space, but not take another stream.
  using Producer = std::function<void(std::byte*)>;
  /// Receives a result. It may be called from any thread, and may fail.
  template <typename Tally>
  using Report = std::function<void(const Tally&)>;

  /// The most bytes that one piece of work changes.
  static constexpr size_t kLargestTile = size_t{4} << 20;
  /// The most bytes that `write` and `lend` take. This leaves room to align the parts of a tile's input.
  static constexpr size_t kLargestWrite = kLargestTile + 16 * 1024;

  Stream() = default;
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  virtual ~Stream() = default;

  /// Room for a tile, which belongs to the holder until the stream is given back.
  virtual std::byte* scratch() = 0;
  /// Puts an input into the space. It serves the work that is given before the next `lend` or write.
  virtual std::byte* lend(size_t size, const Producer& produce) = 0;

  virtual void write(std::byte* to, size_t size, const Producer& produce) = 0;
  /// Like `write`, but the operation fails in the end unless the bytes that arrived have the hash of the bytes that
  /// were sent.
  virtual void write_verified(std::byte* to, size_t size, const Producer& produce) = 0;
  /// Writes a range of `source` as `dtype`.
  virtual void write_cast(std::byte* to, const Tensor& source, Range range, DType dtype,
                          const Report<CastTally>& report) = 0;
  virtual void move(const Move& move, Direction direction) = 0;
  /// Checks the hashes of one tile's chunks, and writes the words that their steps lead to. A chunk that is not the
  /// base gets its present words.
  virtual void take_steps(DType word, std::span<const ChunkSteps> chunks, const Report<StepTally>& report) = 0;
  /// Replaces the packed words of `steps` with the words that those steps lead to. A word's position in the view plus
  /// `position_shift` is its position in the tensor.
  virtual void step_words(DType word, const Move& steps, int64_t position_shift, const Report<StepTally>& report) = 0;
  virtual void checksum(const Move& move, Summed summed, const Report<MemoryChecksum>& report) = 0;
  virtual void merge(DType dtype, const LowRankMerge& merge, const Report<MergeTally>& report) = 0;
  /// Measures from the words at a move's positions to its packed words. With no packed words, nothing moves.
  virtual void measure(DType word, const Move& move, const Report<Distance>& report) = 0;

  // The next methods wait for the stream's earlier work.
  /// Compares two versions of a tile of `count` elements, chunk by chunk. `room` is working memory of the tile's size,
  /// rounded up to 4 bytes.
  virtual std::vector<ComparedChunk> compare(DType dtype, const std::byte* before, const std::byte* after,
                                             int64_t count, std::byte* room) = 0;
  virtual void read(const std::byte* from, ByteSpan out) = 0;
  virtual void wait() = 0;

  /// Writes any number of bytes.
  void upload(std::byte* to, ConstByteSpan data) {
    for (const Range part : cut({0, std::ssize(data)}, kLargestTile)) {
      const auto size = static_cast<size_t>(part.count);
      write(to + part.first, size, [&](std::byte* out) { std::memcpy(out, data.data() + part.first, size); });
    }
  }
};

}  // namespace pt2kit
