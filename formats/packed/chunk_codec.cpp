#include "formats/packed/chunk_codec.h"

#include <xxhash.h>
#include <zstd.h>

#include <numeric>
#include <utility>
#include <vector>

#include "formats/io/buffer.h"
#include "formats/packed/bit_stream.h"
#include "formats/packed/hash_targets.h"
#include "formats/packed/steps.h"
#include "formats/support/per_thread.h"

namespace pt2kit {
namespace {

constexpr uint8_t kPlanesMethod = 0;  // Any other first byte of a block of steps is their width in bits.
constexpr unsigned kWidestPacked = 32;
constexpr unsigned kLargestRiceParameter = 20;

struct ZstdContexts {
  std::unique_ptr<ZSTD_CCtx, size_t (*)(ZSTD_CCtx*)> compressing{nullptr, ZSTD_freeCCtx};
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> decompressing{nullptr, ZSTD_freeDCtx};
};

ZSTD_CCtx* compressor() {
  auto& context = per_thread<ZstdContexts>().compressing;
  if (!context) context.reset(ZSTD_createCCtx());
  if (!context) throw std::bad_alloc();
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_compressionLevel, 1);
  // Steps are close to noise: the entropy coder gains, and short matches only cost.
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_hashLog, 6);
  return context.get();
}

ZSTD_DCtx* decompressor() {
  auto& context = per_thread<ZstdContexts>().decompressing;
  if (!context) context.reset(ZSTD_createDCtx());
  if (!context) throw std::bad_alloc();
  return context.get();
}

/// Codes words of type T. A step is the distance from the old word to the new, zigzag-coded so that short distances are
/// small numbers.
template <typename T>
class WordCodec {
 public:
  static CodedChunk encode(ChangedWords changes, Range range, int64_t row_length) {
    const auto count = static_cast<size_t>(range.count);
    const std::span<const uint32_t> positions = changes.positions;
    const std::span<const T> steps(reinterpret_cast<const T*>(changes.steps), positions.size());
    CodedChunk best{ChunkMode::unchanged, static_cast<uint32_t>(positions.size()), {}};
    if (positions.empty()) return best;
    const auto consider = [&](ChunkMode mode, std::string payload, const std::vector<T>& coded_steps) {
      put_steps(coded_steps, payload);
      if (best.payload.empty() || payload.size() < best.payload.size()) best = {mode, best.changed, std::move(payload)};
    };
    if (positions.size() <= count / 2) consider(ChunkMode::sparse, coded_positions(positions, count), less_one(steps));
    if (const auto runs = changed_rows(positions, range, row_length); !runs.empty())
      consider(ChunkMode::rows, coded_runs(runs), steps_of_runs(positions, steps, runs));
    if (positions.size() >= count / 8)
      consider(ChunkMode::dense, {}, steps_of_runs(positions, steps, {{0, range.count}}));
    return best;
  }

  static DecodedChunk decode(ChunkMode mode, std::string_view payload, size_t count) {
    ByteReader in(payload, "a chunk");
    if (mode == ChunkMode::dense) return {{}, read_steps(in, count)};
    DecodedChunk chunk;
    chunk.positions = mode == ChunkMode::sparse ? read_positions(in, count) : positions_in(read_runs(in, count));
    chunk.steps = read_steps(in, chunk.positions.size());
    if (mode == ChunkMode::sparse) {
      for (T& step : words_of(chunk.steps)) ++step;
    } else {
      drop_idle_steps(chunk);
    }
    return chunk.bytes() > count * sizeof(T) ? spread(chunk, count) : std::move(chunk);
  }

 private:
  static constexpr unsigned kBits = sizeof(T) * 8;

  static std::span<T> words_of(std::vector<std::byte>& bytes) {
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }

  /// No listed step is 0, so each is stored less 1.
  static std::vector<T> less_one(std::span<const T> steps) {
    std::vector<T> stored(steps.begin(), steps.end());
    for (T& step : stored) --step;
    return stored;
  }

  /// A step for every word of the runs, which hold all the positions.
  static std::vector<T> steps_of_runs(std::span<const uint32_t> positions, std::span<const T> steps,
                                      const std::vector<Range>& runs) {
    std::vector<T> all(static_cast<size_t>(count_in(runs)));
    size_t next = 0;
    int64_t done = 0;
    for (const Range run : runs) {
      for (; next < positions.size() && positions[next] < run.end(); ++next)
        all[static_cast<size_t>(done + positions[next] - run.first)] = steps[next];
      done += run.count;
    }
    return all;
  }

  static std::vector<uint32_t> positions_in(const std::vector<Range>& runs) {
    std::vector<uint32_t> positions;
    for (const Range run : runs) {
      positions.resize(positions.size() + static_cast<size_t>(run.count));
      std::iota(positions.end() - run.count, positions.end(), static_cast<uint32_t>(run.first));
    }
    return positions;
  }

  static void drop_idle_steps(DecodedChunk& chunk) {
    const std::span<T> steps = words_of(chunk.steps);
    size_t kept = 0;
    for (size_t i = 0; i < steps.size(); ++i) {
      chunk.positions[kept] = chunk.positions[i];
      steps[kept] = steps[i];
      kept += steps[i] != 0 ? 1 : 0;
    }
    chunk.positions.resize(kept);
    chunk.steps.resize(kept * sizeof(T));
  }

  static DecodedChunk spread(DecodedChunk& listed, size_t count) {
    DecodedChunk dense{{}, std::vector<std::byte>(count * sizeof(T))};
    const std::span<T> from = words_of(listed.steps);
    const std::span<T> to = words_of(dense.steps);
    for (size_t i = 0; i < from.size(); ++i) to[listed.positions[i]] = from[i];
    return dense;
  }

  /// The runs of rows that hold changes. Empty unless they are mostly changed and leave something out.
  static std::vector<Range> changed_rows(std::span<const uint32_t> positions, Range range, int64_t row_length) {
    std::vector<Range> runs;
    int64_t covered = 0;
    for (const uint32_t position : positions) {
      if (!runs.empty() && position < runs.back().end()) continue;
      const Range row =
          intersect({(range.first + position) / row_length * row_length - range.first, row_length}, {0, range.count});
      if (runs.empty() || runs.back().end() != row.first) runs.push_back({row.first, 0});
      runs.back().count += row.count;
      covered += row.count;
      if (row_length == 1 || covered == range.count || covered > 4 * std::ssize(positions)) return {};
    }
    return runs;
  }

  static std::string coded_positions(std::span<const uint32_t> positions, size_t count) {
    // The best Rice parameter for geometric gaps is near the logarithm of their mean.
    const auto k =
        static_cast<unsigned>(std::bit_width(std::max<size_t>((count - positions.size()) / positions.size(), 1)) - 1);
    std::string out;
    append(out, static_cast<uint32_t>(positions.size()));
    append(out, static_cast<uint8_t>(k));
    BitWriter bits(out, (count >> k) + positions.size() * (k + 1));
    uint32_t next = 0;
    for (const uint32_t position : positions) bits.put_rice(position - std::exchange(next, position + 1), k);
    bits.finish();
    return out;
  }

  static std::vector<uint32_t> read_positions(ByteReader& in, size_t count) {
    const auto changed = in.next<uint32_t>();
    const auto k = in.next<uint8_t>();
    if (changed > count || k > kLargestRiceParameter) fail_damaged("a chunk's positions are malformed");
    std::vector<uint32_t> positions(changed);
    BitReader bits(in.rest());
    uint64_t next = 0;
    uint32_t* position = positions.data();
    bits.get_rice_codes(changed, k, [&](uint64_t gap) {
      *position++ = static_cast<uint32_t>(next + gap);
      next += gap + 1;
    });
    if (next > count) fail_damaged("a chunk has a position past its end");
    in.take(bits.bytes_used());
    return positions;
  }

  static std::string coded_runs(const std::vector<Range>& runs) {
    std::string out;
    append(out, static_cast<uint32_t>(runs.size()));
    for (const Range run : runs) {
      append(out, static_cast<uint32_t>(run.first));
      append(out, static_cast<uint32_t>(run.count));
    }
    return out;
  }

  static std::vector<Range> read_runs(ByteReader& in, size_t count) {
    std::vector<Range> runs;
    for (auto left = in.next<uint32_t>(); left > 0; --left) {
      const Range run{in.next<uint32_t>(), in.next<uint32_t>()};
      if (run.end() > static_cast<int64_t>(count) || (!runs.empty() && run.first < runs.back().end()))
        fail_damaged("a chunk's rows are malformed");
      runs.push_back(run);
    }
    return runs;
  }

  static void put_steps(const std::vector<T>& steps, std::string& out) {
    T all = 1;
    for (const T step : steps) all |= step;
    const auto width = static_cast<unsigned>(std::bit_width(all));
    const size_t start = out.size();
    if (width > 1) {
      put_planes(steps, out);
      if (width > kWidestPacked || out.size() - start <= steps.size() * width / 8) return;
      out.resize(start);
    }
    append(out, static_cast<uint8_t>(width));
    BitWriter bits(out, steps.size() * width);
    const size_t per_field = kWidestPacked / width;
    for (size_t first = 0; first < steps.size(); first += per_field) {
      const size_t count = std::min(per_field, steps.size() - first);
      uint64_t field = 0;
      for (size_t i = 0; i < count; ++i) field |= uint64_t{steps[first + i]} << (i * width);
      bits.put(field, static_cast<unsigned>(count * width));
    }
    bits.finish();
  }

  static void put_planes(const std::vector<T>& steps, std::string& out) {
    append(out, kPlanesMethod);
    const Buffer plane(steps.size());
    const Buffer packed(ZSTD_compressBound(steps.size()));
    for (unsigned shift = 0; shift < kBits; shift += 8) {
      for (size_t i = 0; i < steps.size(); ++i) plane.as<uint8_t>()[i] = static_cast<uint8_t>(steps[i] >> shift);
      const size_t size = ZSTD_compress2(compressor(), packed.data(), packed.size(), plane.data(), plane.size());
      if (ZSTD_isError(size) != 0) fail_out_of_memory("cannot compress: {}", ZSTD_getErrorName(size));
      append(out, static_cast<uint32_t>(size));
      out.append(packed.as<char>(), size);
    }
  }

  static std::vector<std::byte> read_steps(ByteReader& in, size_t count) {
    std::vector<std::byte> bytes(count * sizeof(T));
    const std::span<T> steps = words_of(bytes);
    const auto method = in.next<uint8_t>();
    if (method != kPlanesMethod) {
      if (method > std::min(kBits, kWidestPacked)) fail_damaged("a chunk's steps are too wide");
      BitReader bits(in.rest());
      for (T& step : steps) step = static_cast<T>(bits.get(method));
      return bytes;
    }
    const Buffer plane(count);
    for (unsigned shift = 0; shift < kBits; shift += 8) {
      const std::string_view frame = in.take(in.next<uint32_t>());
      if (ZSTD_decompressDCtx(decompressor(), plane.data(), count, frame.data(), frame.size()) != count)
        fail_damaged("a chunk does not decompress");
      for (size_t i = 0; i < count; ++i) steps[i] |= static_cast<T>(static_cast<T>(plane.as<uint8_t>()[i]) << shift);
    }
    return bytes;
  }
};

template <typename Work>
auto with_codec(DType dtype, const Work& work) {
  return with_word(size_of(component_of(dtype)),
                   [&]<typename T>(T) { return work(WordCodec<T>(), components_in(dtype)); });
}

}  // namespace

CodedChunk encode_chunk(DType dtype, ChangedWords changes, Range range, int64_t row_length) {
  return with_codec(dtype, [&](const auto& codec, int64_t parts) {
    return codec.encode(changes, {range.first * parts, range.count * parts}, row_length * parts);
  });
}

DecodedChunk decode_chunk(DType dtype, ChunkMode mode, std::string_view payload, int64_t count) {
  if (mode == ChunkMode::unchanged) return {};
  return with_codec(dtype, [&](const auto& codec, int64_t parts) {
    return codec.decode(mode, payload, static_cast<size_t>(count * parts));
  });
}

DecodedChunk steps_within(DType dtype, const DecodedChunk& chunk, std::span<const Range> runs) {
  const size_t width = size_of(component_of(dtype));
  DecodedChunk kept;
  const auto keep_steps = [&](int64_t first, int64_t count) {
    const auto steps =
        std::span(chunk.steps).subspan(static_cast<size_t>(first) * width, static_cast<size_t>(count) * width);
    kept.steps.insert(kept.steps.end(), steps.begin(), steps.end());
  };
  auto next = chunk.positions.begin();
  int64_t done = 0;
  for (const Range run : runs) {
    if (chunk.positions.empty() && !chunk.steps.empty()) keep_steps(run.first, run.count);
    const auto first = std::lower_bound(next, chunk.positions.end(), run.first);
    for (next = first; next != chunk.positions.end() && *next < run.end(); ++next)
      kept.positions.push_back(static_cast<uint32_t>(done + *next - run.first));
    keep_steps(first - chunk.positions.begin(), next - first);
    done += run.count;
  }
  return kept;
}

void reverse_steps(DType dtype, DecodedChunk& chunk) {
  with_word(size_of(component_of(dtype)), [&]<typename T>(T) {
    for (T& step : std::span(reinterpret_cast<T*>(chunk.steps.data()), chunk.steps.size() / sizeof(T)))
      step = step_between<T>(after_step<T>(0, step, false), 0, false);
  });
}

uint64_t hash_of(ConstByteSpan data) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return hash_with_avx512(data.data(), data.size());
  if (__builtin_cpu_supports("avx2")) return hash_with_avx2(data.data(), data.size());
#endif
  return XXH3_64bits(data.data(), data.size());
}

}  // namespace pt2kit
