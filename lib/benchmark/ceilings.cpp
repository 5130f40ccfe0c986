#include "lib/benchmark/ceilings.h"

#include "formats/io/input_files.h"
#include "lib/benchmark/page_cache.h"
#include "lib/benchmark/recorder.h"

namespace pt2kit {
namespace {

// This size is far past any cache, and small enough to fit beside the weights.
constexpr uint64_t kLargestCeilingBytes = uint64_t{1} << 30;

std::vector<Range> pieces_of(uint64_t bytes) { return cut({0, static_cast<int64_t>(bytes)}, Stream::kLargestTile); }

uint64_t affordable(const MemorySpace& space, uint64_t bytes) {
  return std::max<uint64_t>(std::min({bytes, kLargestCeilingBytes, space.free_bytes() / 4}), 1);
}

template <typename Work>
std::string time_ceiling(std::vector<Phase>& ceilings, const std::string& name, uint64_t bytes, const Work& work) {
  time_phase(ceilings, name, work).bytes = bytes;
  return name;
}

}  // namespace

std::string time_read(const std::vector<Path>& files, uint64_t bytes, bool cold, const Job& job,
                      std::vector<Phase>& ceilings) {
  const auto host = make_host_space();
  bytes = affordable(*host, bytes);
  std::vector<std::tuple<Bytes, Range, uint64_t>> reads;
  InputFiles opened;
  uint64_t total = 0;
  for (size_t i = 0; i < files.size() && total < bytes; ++i) {
    const Bytes file = opened.open(files[i]);
    for (const Range range : pieces_of(std::min(file->size(), bytes - total))) {
      reads.emplace_back(file, range, total);
      total += static_cast<uint64_t>(range.count);
    }
  }
  if (cold) drop_from_cache(files);
  Allocation memory;
  return time_ceiling(ceilings, cold ? "disk read" : "cached read", total, [&] {
    memory = host->allocate(total);
    job.for_each(reads.size(), [&](size_t index) {
      const auto& [file, range, at] = reads[index];
      file->read(static_cast<uint64_t>(range.first), {memory.get() + at, static_cast<size_t>(range.count)});
    });
  });
}

std::string time_copy(MemorySpace& space, bool is_host, uint64_t bytes, const Job& job, std::vector<Phase>& ceilings) {
  bytes = affordable(space, bytes);
  const Allocation from = space.allocate(bytes);
  const Allocation to = space.allocate(bytes);
  const std::vector<Range> pieces = pieces_of(bytes);
  for (std::byte* memory : {to.get(), from.get()}) {
    job.for_each(pieces.size(), [&](size_t index) {
      const auto size = static_cast<size_t>(pieces[index].count);
      space.stream()->write(memory + pieces[index].first, size, [&](std::byte* out) { std::memset(out, 1, size); });
    });
  }
  space.finish();
  return time_ceiling(ceilings, is_host ? "memory copy" : "device copy", bytes,
                      [&] { space.copy(to.get(), from.get(), bytes, job); });
}

std::string time_upload(MemorySpace& space, uint64_t bytes, const Job& job, std::vector<Phase>& ceilings) {
  bytes = affordable(space, bytes);
  const Allocation to = space.allocate(bytes);
  const std::vector<Range> pieces = pieces_of(bytes);
  return time_ceiling(ceilings, "pinned copy", bytes, [&] {
    for (const Range piece : pieces)
      space.stream()->write(to.get() + piece.first, static_cast<size_t>(piece.count),
                            [&](std::byte* /*out*/) { job.check_cancelled(); });
    space.finish();
  });
}

}  // namespace pt2kit
