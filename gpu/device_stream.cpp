#include "gpu/device_stream.h"

#include <utility>

#include "formats/numeric/cast.h"
#include "formats/support/fail.h"
#include "gpu/difference_code.h"
#include "gpu/memory_bytes.h"

namespace pt2kit {

size_t Download::room() const { return round_up<size_t>(bytes_of(range.count, dtype), kAccessBytes); }

DeviceStream::DeviceStream(Accelerator& accelerator, std::byte* pinned, std::byte* device)
    : accelerator_(accelerator), pinned_(pinned), device_(device), raw_(accelerator.make_stream(Priority::lowest)) {}

void DeviceStream::begin_independent_work() {
  tasks_.begin_chain();
  holder_uses_scratch_ = false;
  if (!has_work_) pinned_used_ = 0;
}

RawStream& DeviceStream::raw() {
  has_work_ = true;
  tasks_use_scratch_ = false;
  const size_t offset = kResultBytes + std::exchange(tables_used_, tables_used_ + tasks_.table_bytes());
  tasks_.launch(*raw_, pinned_ + offset, device_ + offset);
  return *raw_;
}

std::byte* DeviceStream::scratch() {
  if (tasks_use_scratch_ && !holder_uses_scratch_) raw();
  holder_uses_scratch_ = true;
  return device_ + kBuffersOffset;
}

// Only this method starts the buffer again, so a wait for another reason leaves a lent input in place.
std::byte* DeviceStream::take_pinned(size_t size) {
  if (size > kLargestWrite) fail_device("a transfer of {} bytes does not fit a stream", size);
  if (size > kLargestWrite - pinned_used_) {
    wait();
    pinned_used_ = 0;
  }
  has_work_ = true;
  return pinned_ + kBuffersOffset + std::exchange(pinned_used_, pinned_used_ + round_up(size, kAllocationAlignment));
}

void DeviceStream::make_room_for_task(size_t result_bytes) {
  const size_t table_bytes = tables_used_ + tasks_.table_bytes() + TaskBatches::kLargestEntry;
  if (result_bytes > kResultBytes - results_used_ || table_bytes > kTableBytes) wait();
}

void DeviceStream::queue(const GpuTask& task, uint32_t blocks) {
  make_room_for_task(0);
  tasks_.add(task, blocks);
  has_work_ = true;
  tasks_use_scratch_ |= holder_uses_scratch_;
}

template <typename Result, typename MakeTask>
void DeviceStream::queue_for(const MakeTask& make_task, uint32_t blocks, const Report<Result>& report) {
  make_room_for_task(sizeof(Result));
  has_work_ = true;
  if (results_used_ == 0) raw_->zero(device_, kResultBytes);
  const size_t offset = std::exchange(results_used_, results_used_ + sizeof(Result));
  queue(make_task(reinterpret_cast<Result*>(device_ + offset)), blocks);
  reports_.emplace_back([report, result = pinned_ + offset] { report(load<Result>(result)); });
}

void DeviceStream::wait() {
  if (!has_work_) return;
  RawStream& stream = raw();
  if (results_used_ > 0) stream.copy(pinned_, device_, results_used_);
  stream.wait();
  has_work_ = false;
  results_used_ = tables_used_ = 0;
  for (const auto& report : std::exchange(reports_, {})) report();
}

void DeviceStream::abandon() noexcept {
  tasks_.clear();
  reports_.clear();
  results_used_ = 0;
  try {
    wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller is reporting an earlier failure.
  }
}

// The copy must not overtake the holder's earlier tasks, which may use the same memory.
void DeviceStream::write(std::byte* to, size_t size, const Producer& produce) {
  if (size == 0) return;
  std::byte* pinned = take_pinned(size);
  produce(pinned);
  (tasks_.has_chain_tasks() ? raw() : *raw_).copy(to, pinned, size);
}

// An input has the same offset on the device as in the pinned buffer, so it overwrites no input that a task still
// needs.
std::byte* DeviceStream::lend(size_t size, const Producer& produce) {
  std::byte* pinned = take_pinned(size);
  std::byte* input = device_ + kLargestTile + (pinned - pinned_);
  produce(pinned);
  if (size > 0) raw_->copy(input, pinned, size);
  return input;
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
  queue_for<Hashes>(hash, static_cast<uint32_t>(pieces.size()), [this, sent](const Hashes& arrived) {
    if (arrived != sent)
      fail_device("the bytes that arrived on {} are not those that were sent", accelerator_.description());
  });
}

void DeviceStream::write_cast(std::byte* to, const Tensor& source, Range range, DType dtype,
                              const Report<CastTally>& report) {
  const std::optional<GpuTensor> on_gpu = gpu_tensor_of(source);
  if (on_gpu && on_gpu->reader->gpu() == accelerator_.number() && can_convert_on_gpu(source.dtype, dtype))
    return convert(to, on_gpu->view, range, dtype, report);
  // Another GPU casts its values before they come down.
  const bool casts_on_device = has_cast_kernel(source.dtype, dtype) && !on_gpu;
  const DType sent = casts_on_device ? source.dtype : dtype;
  for (const Range part : cut(range, static_cast<int64_t>(kLargestTile / size_of(sent)))) {
    std::byte* out = to + bytes_of(part.first - range.first, dtype);
    if (!casts_on_device) {
      CastTally tally;
      write(out, bytes_of(part.count, sent), [&](std::byte* pinned) { read_as(source, part, dtype, pinned, tally); });
      report(tally);
      continue;
    }
    std::byte* in = lend(bytes_of(part.count, sent), [&](std::byte* pinned) { source.read(part, pinned); });
    convert(out, {in, source.dtype, Layout::row_major({part.count})}, {0, part.count}, dtype, report);
  }
}

void DeviceStream::convert(std::byte* to, const DeviceView& from, Range range, DType dtype,
                           const Report<CastTally>& report) {
  const Move words = from.move(range, to);
  if (from.dtype == dtype) {
    move(words, Direction::gather);
    return count(to, range.count, dtype, report);
  }
  const bool is_row_major = words.view.axes == 0;
  const auto cast = [&](CastTally* tally) {
    return cast_kernel(from.dtype, dtype,
                       {.in = is_row_major ? words.address_of(0) : words.base,
                        .out = to,
                        .count = words.count,
                        .tally = tally,
                        .view = words.view,
                        .origin = is_row_major ? 0 : range.first});
  };
  queue_for(cast, accelerator_.blocks_for(words.count / kAccessBytes), report);
}

void DeviceStream::count(const std::byte* values, int64_t count, DType dtype, const Report<CastTally>& report) {
  if (!report || !is_floating(component_of(dtype))) return;
  const auto words = static_cast<uint32_t>(count * components_in(dtype));
  const auto search = [&](CastTally* tally) {
    return CountKernel{values, words, info(component_of(dtype)).format, tally};
  };
  queue_for(search, accelerator_.blocks_for(words / kAccessBytes), report);
}

void DeviceStream::download(std::span<Download> parts) {
  wait();
  std::byte* const pinned = pinned_ + kBuffersOffset;
  std::vector<const std::byte*> sources;
  size_t used = 0;
  for (Download& part : parts) {
    if (part.room() > kLargestDownload - used) fail_device("a download does not fit a stream");
    begin_independent_work();
    const bool is_ready = part.dtype == part.view.dtype && part.view.layout.is_row_major();
    std::byte* const source =
        is_ready ? part.view.base + bytes_of(part.range.first, part.dtype) : device_ + kBuffersOffset + used;
    Report<CastTally> report = [&part](const CastTally& tally) { part.tally = tally; };
    if (!part.is_counted && part.dtype == part.view.dtype) report = nullptr;
    if (is_ready) {
      count(source, part.range.count, part.dtype, report);
    } else {
      convert(source, part.view, part.range, part.dtype, report);
    }
    sources.push_back(source);
    part.values = pinned + std::exchange(used, used + part.room());
  }
  for (size_t i = 0; i < parts.size(); ++i)
    raw().copy(pinned + (parts[i].values - pinned), sources[i], bytes_of(parts[i].range.count, parts[i].dtype));
  wait();
}

void DeviceStream::move(const Move& move, Direction direction) {
  if (move.count > 0) queue(MoveKernel{move, direction}, accelerator_.blocks_for(move.work()));
}

void DeviceStream::take_steps(DType word, std::span<const ChunkSteps> chunks, const Report<StepTally>& report) {
  static_assert(StepsKernel::kMostChunks * kChunkElements >= kLargestTile);
  const auto step = [&](StepTally* tally) {
    StepsKernel kernel{.chunks = {}, .format = info(word).format, .tally = tally, .secret = hash_secret()};
    std::ranges::copy(chunks, kernel.chunks);
    return kernel;
  };
  queue_for(step, static_cast<uint32_t>(chunks.size()), report);
}

void DeviceStream::step_words(DType word, const Move& steps, int64_t position_shift, const Report<StepTally>& report) {
  const auto step = [&](StepTally* tally) {
    return ListedStepsKernel{steps, position_shift, info(word).format, tally};
  };
  queue_for(step, accelerator_.blocks_for(steps.count), report);
}

void DeviceStream::checksum(const Move& move, Summed summed, const Report<MemoryChecksum>& report) {
  const auto sum = [&](MemoryChecksum* total) { return ChecksumKernel{move, summed, total}; };
  queue_for(sum, accelerator_.blocks_for(move.count / Move::kInFlight), report);
}

void DeviceStream::merge(DType dtype, const LowRankMerge& merge, const Report<MergeTally>& report) {
  const auto add = [&](MergeTally* tally) { return LowRankKernel{merge, info(dtype).format, tally}; };
  queue_for(add, accelerator_.blocks_for(static_cast<uint64_t>(add(nullptr).work())), report);
}

void DeviceStream::measure(DType word, const Move& move, const Report<Distance>& report) {
  const auto sum = [&](Distance* total) { return DistanceKernel{move, info(word).format, total}; };
  queue_for(sum, accelerator_.blocks_for(move.count / kAccessBytes), report);
}

std::vector<ComparedChunk> DeviceStream::compare(DType dtype, const std::byte* before, const std::byte* after,
                                                 int64_t count, std::byte* room) {
  using Results = std::array<DifferenceKernel::Result, DifferenceKernel::kMostChunks>;
  const auto chunks = static_cast<size_t>(divide_up(count, kChunkElements));
  const auto find = [&](Results* results) {
    return DifferenceKernel{.before = before,
                            .after = after,
                            .count = static_cast<uint32_t>(count * components_in(dtype)),
                            .chunk_words = static_cast<uint32_t>(kChunkElements * components_in(dtype)),
                            .format = info(component_of(dtype)).format,
                            .codes = room,
                            .results = reinterpret_cast<DifferenceKernel::Result*>(results),
                            .secret = hash_secret()};
  };
  const auto results = std::make_shared<Results>();
  queue_for<Results>(find, static_cast<uint32_t>(chunks), [results](const Results& found) { *results = found; });
  wait();

  // Each code keeps the offset of its chunk.
  std::byte* const codes = pinned_ + kBuffersOffset;
  const size_t chunk_bytes = bytes_of(kChunkElements, dtype);
  for (size_t i = 0; i < chunks; ++i) {
    if ((*results)[i].bytes > 0) raw().copy(codes + i * chunk_bytes, room + i * chunk_bytes, (*results)[i].bytes);
  }
  wait();
  std::vector<ComparedChunk> compared;
  for (size_t i = 0; i < chunks; ++i)
    compared.push_back(read_difference(component_of(dtype), (*results)[i], codes + i * chunk_bytes));
  return compared;
}

const std::byte* DeviceStream::fetch(const std::byte* from, size_t size) {
  std::byte* pinned = take_pinned(size);
  raw().copy(pinned, from, size);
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
