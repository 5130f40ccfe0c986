#include "gpu/device_stream.h"

#include <utility>

#include "formats/numeric/cast.h"
#include "formats/packed/chunk_codec.h"
#include "formats/support/fail.h"

namespace pt2kit {

DeviceStream::DeviceStream(Accelerator& accelerator, std::byte* pinned, std::byte* device)
    : accelerator_(accelerator), pinned_(pinned), device_(device), raw_(accelerator.make_stream(Priority::lowest)) {}

RawStream& DeviceStream::raw() {
  has_work_ = true;
  return *raw_;
}

std::byte* DeviceStream::take_pinned(size_t size) {
  if (size > kLargestWrite) fail_device("a transfer of {} bytes does not fit a stream", size);
  if (size > kLargestWrite - pinned_used_) wait();
  has_work_ = true;
  return pinned_ + std::exchange(pinned_used_, pinned_used_ + round_up(size, kAllocationAlignment));
}

template <typename Result, typename MakeKernel>
void DeviceStream::launch_for(const MakeKernel& make_kernel, uint32_t blocks, const Report<Result>& report) {
  if (sizeof(Result) > kResultBytes - results_used_) wait();
  if (results_used_ == 0) raw().zero(device_results(), kResultBytes);
  const size_t offset = std::exchange(results_used_, results_used_ + sizeof(Result));
  raw().launch(make_kernel(reinterpret_cast<Result*>(device_results() + offset)), blocks);
  reports_.emplace_back([report, result = pinned_ + kLargestWrite + offset] { report(load<Result>(result)); });
}

void DeviceStream::wait() {
  if (!has_work_) return;
  if (results_used_ > 0) raw_->copy(pinned_ + kLargestWrite, device_results(), results_used_);
  raw_->wait();
  has_work_ = false;
  pinned_used_ = results_used_ = 0;
  for (const auto& report : std::exchange(reports_, {})) report();
}

void DeviceStream::abandon() noexcept {
  reports_.clear();
  results_used_ = 0;
  try {
    wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller is reporting an earlier failure.
  }
}

void DeviceStream::write(std::byte* to, size_t size, const Producer& produce) {
  if (size == 0) return;
  std::byte* pinned = take_pinned(size);
  produce(pinned);
  raw_->copy(to, pinned, size);
}

// The stream's order keeps this copy behind the kernels that read the last input.
std::byte* DeviceStream::lend(size_t size, const Producer& produce) {
  write(device_ + kLargestTile, size, produce);
  return device_ + kLargestTile;
}

void DeviceStream::write_verified(std::byte* to, size_t size, const Producer& produce) {
  using Hashes = std::array<uint64_t, divide_up<size_t>(kLargestWrite, HashKernel::kPieceBytes)>;
  if (size == 0) return;
  const std::vector<Range> pieces = cut({0, static_cast<int64_t>(size)}, HashKernel::kPieceBytes);
  Hashes sent{};
  write(to, size, [&](std::byte* out) {
    produce(out);
    for (size_t i = 0; i < pieces.size(); ++i)
      sent[i] = hash_of({out + pieces[i].first, static_cast<size_t>(pieces[i].count)});
  });
  const auto hash = [&](Hashes* hashes) {
    return HashKernel{.data = to,
                      .size = static_cast<uint32_t>(size),
                      .hashes = reinterpret_cast<uint64_t*>(hashes),
                      .secret = hash_secret()};
  };
  launch_for<Hashes>(hash, static_cast<uint32_t>(pieces.size()), [this, sent](const Hashes& arrived) {
    if (arrived != sent)
      fail_device("the bytes that arrived on {} are not those that were sent", accelerator_.description());
  });
}

void DeviceStream::write_cast(std::byte* to, const Tensor& source, Range range, DType dtype,
                              const Report<CastTally>& report) {
  const bool casts_on_device = has_cast_kernel(source.dtype, dtype);
  const DType sent = casts_on_device ? source.dtype : dtype;
  for (const Range part : cut(range, static_cast<int64_t>(kLargestTile / size_of(sent)))) {
    std::byte* out = to + bytes_of(part.first - range.first, dtype);
    if (!casts_on_device) {
      CastTally tally;
      write(out, bytes_of(part.count, sent), [&](std::byte* pinned) { read_as(source, part, dtype, pinned, tally); });
      report(tally);
      continue;
    }
    const std::byte* in = lend(bytes_of(part.count, sent), [&](std::byte* pinned) { source.read(part, pinned); });
    const auto count = static_cast<uint32_t>(part.count);
    const auto cast = [&](CastTally* tally) {
      return cast_kernel(source.dtype, dtype, {.in = in, .out = out, .count = count, .tally = tally});
    };
    launch_for(cast, accelerator_.blocks_for(count / kAccessBytes), report);
  }
}

void DeviceStream::move(const Move& move, Direction direction) {
  if (move.count > 0) raw().launch(MoveKernel{move, direction}, accelerator_.blocks_for(move.work()));
}

void DeviceStream::take_steps(DType word, std::span<const ChunkSteps> chunks, const Report<StepTally>& report) {
  static_assert(StepsKernel::kMostChunks * kChunkElements >= kLargestTile);
  const auto step = [&](StepTally* tally) {
    StepsKernel kernel{.chunks = {}, .format = info(word).format, .tally = tally, .secret = hash_secret()};
    std::ranges::copy(chunks, kernel.chunks);
    return kernel;
  };
  launch_for(step, static_cast<uint32_t>(chunks.size()), report);
}

void DeviceStream::step_words(DType word, const Move& steps, int64_t position_shift, const Report<StepTally>& report) {
  const auto step = [&](StepTally* tally) {
    return ListedStepsKernel{steps, position_shift, info(word).format, tally};
  };
  launch_for(step, accelerator_.blocks_for(steps.count), report);
}

void DeviceStream::checksum(const Move& move, Summed summed, const Report<MemoryChecksum>& report) {
  const auto sum = [&](MemoryChecksum* total) { return ChecksumKernel{move, summed, total}; };
  launch_for(sum, accelerator_.blocks_for(move.count / Move::kInFlight), report);
}

void DeviceStream::merge(DType dtype, const LowRankMerge& merge, const Report<MergeTally>& report) {
  const auto add = [&](MergeTally* tally) { return LowRankKernel{merge, info(dtype).format, tally}; };
  launch_for(add, accelerator_.blocks_for(static_cast<uint64_t>(add(nullptr).work())), report);
}

void DeviceStream::measure(DType word, const std::byte* before, const std::byte* after, uint32_t count,
                           const Report<Distance>& report) {
  const auto sum = [&](Distance* total) {
    return DistanceKernel{
        .before = before, .after = after, .count = count, .format = info(word).format, .total = total};
  };
  launch_for(sum, accelerator_.blocks_for(count / kAccessBytes), report);
}

const std::byte* DeviceStream::fetch(const std::byte* from, size_t size) {
  std::byte* pinned = take_pinned(size);
  raw_->copy(pinned, from, size);
  wait();
  return pinned;
}

void DeviceStream::read(const std::byte* from, ByteSpan out) {
  for (const Range part : cut({0, std::ssize(out)}, kLargestTile)) {
    const auto size = static_cast<size_t>(part.count);
    std::memcpy(out.data() + part.first, fetch(from + part.first, size), size);
  }
}

}  // namespace pt2kit
