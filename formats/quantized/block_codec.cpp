#include "formats/quantized/block_codec.h"

#include <cmath>
#include <condition_variable>
#include <deque>
#include <utility>
#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/quantized/block_grid.h"
#include "formats/support/fail.h"
#include "formats/tensor/computed.h"

namespace pt2kit {
namespace {

void read_floats(const Tensor& tensor, Range range, float* out) {
  CastTally ignored;
  read_as(tensor, range, DType::float32, reinterpret_cast<std::byte*>(out), ignored);
}

void widen_codes(DType dtype, const std::byte* codes, float* out, size_t count) {
  CastTally ignored;
  if (is_floating(dtype)) {
    cast(dtype, codes, DType::float32, reinterpret_cast<std::byte*>(out), count, ignored);
  } else {
    vector_kernels().widen_codes(codes, dtype == DType::int8, out, count);
  }
}

void read_levels(const Tensor& codes, Range range, float* out) {
  const Buffer bytes(static_cast<size_t>(range.count));
  codes.read(range, bytes.data());
  widen_codes(codes.dtype, bytes.data(), out, bytes.size());
}

class BlockEncoder {
 public:
  BlockEncoder(BlockScheme scheme, Unquantized floats)
      : scheme_(std::move(scheme)),
        floats_(std::move(floats)),
        grid_(floats_.values.shape, scheme_.block),
        large_bands_(grid_.band_elements() > kCodedElements
                         ? static_cast<size_t>(grid_.bands_of_elements({0, floats_.values.count()}).count)
                         : 0) {}

  void read_codes(Range range, std::byte* out) {
    EncodeTally::Figures figures;
    for_each_batch(grid_.bands_of_elements(range),
                   [&](Range bands, std::span<const BlockParams> params, const float* values) {
                     const Range all = grid_.elements_of(bands);
                     for (const Range part : cut(intersect(range, all), kCodedElements)) {
                       const Buffer own(values == nullptr ? bytes_of(part.count, DType::float32) : 0);
                       if (values == nullptr) read_rounded(floats_.values, part, scheme_.input, own.as<float>());
                       encode(part, values == nullptr ? own.as<float>() : values + (part.first - all.first), params,
                              grid_.scales_of(bands).first, out + (part.first - range.first), figures);
                     }
                   });
    floats_.tally->add(figures);
  }

  void read_params(float BlockParams::* member, Range range, std::byte* out) {
    for_each_batch(grid_.bands_of_scales(range),
                   [&](Range bands, std::span<const BlockParams> params, const float* /*values*/) {
                     const Range all = grid_.scales_of(bands);
                     const Range part = intersect(range, all);
                     for (int64_t at = part.first; at < part.end(); ++at)
                       std::memcpy(out + bytes_of(at - range.first, DType::float32),
                                   &(params[static_cast<size_t>(at - all.first)].*member), sizeof(float));
                   });
  }

 private:
  /// A band that is too large to hold, and so is read twice. The threads that need its scales share the first reading.
  struct LargeBand {
    int64_t pieces_begun = 0;
    int64_t pieces_done = 0;
    std::vector<Extremes> extremes;
    std::vector<BlockParams> params;
    std::exception_ptr failure;
  };

  /// `visit` gets some bands, their scales, and their values if those are few enough to hold.
  template <typename Visit>
  void for_each_batch(Range bands, const Visit& visit) {
    for (const Range batch : cut(bands, std::max<int64_t>(kCodedElements / grid_.band_elements(), 1))) {
      if (!large_bands_.empty()) {
        visit(batch, params_of_large_band(batch), nullptr);
        continue;
      }
      const Buffer values(bytes_of(grid_.elements_of(batch).count, DType::float32));
      visit(batch, params_for(find_extremes(batch, grid_.elements_of(batch), values.as<float>())), values.as<float>());
    }
  }

  /// Reads some elements of some bands into `values`.
  std::vector<Extremes> find_extremes(Range bands, Range elements, float* values) const {
    const Range scales = grid_.scales_of(bands);
    std::vector<Extremes> found(static_cast<size_t>(scales.count));
    read_rounded(floats_.values, elements, scheme_.input, values);
    grid_.for_each_run(elements, [&, extremes = vector_kernels().extremes](int64_t at, size_t count, int64_t scale) {
      found[static_cast<size_t>(scale - scales.first)].merge(extremes(values + at, count));
    });
    return found;
  }

  std::vector<BlockParams> params_for(const std::vector<Extremes>& extremes) const {
    std::vector<BlockParams> params;
    params.reserve(extremes.size());
    for (const Extremes& block : extremes) params.push_back(choose_params(scheme_, block));
    return params;
  }

  std::span<const BlockParams> params_of_large_band(Range one) {
    LargeBand& band = large_bands_[static_cast<size_t>(one.first)];
    const Range all = grid_.elements_of(one);
    const int64_t pieces = divide_up(all.count, kCodedElements);
    std::unique_lock lock(mutex_);
    try {
      while (band.pieces_begun < pieces && !band.failure) {
        const Range piece = intersect(all, {all.first + band.pieces_begun++ * kCodedElements, kCodedElements});
        lock.unlock();
        const std::vector<Extremes> found =
            find_extremes(one, piece, Buffer(bytes_of(piece.count, DType::float32)).as<float>());
        lock.lock();
        band.extremes.resize(found.size());
        for (size_t i = 0; i < found.size(); ++i) band.extremes[i].merge(found[i]);
        if (++band.pieces_done == pieces) band.params = params_for(std::exchange(band.extremes, {}));
      }
    } catch (const std::exception&) {
      if (!lock.owns_lock()) lock.lock();
      band.failure = std::current_exception();
    }
    surveyed_.notify_all();
    surveyed_.wait(lock, [&] { return band.failure || !band.params.empty(); });
    if (band.failure) std::rethrow_exception(band.failure);
    return band.params;
  }

  void encode(Range range, const float* values, std::span<const BlockParams> params, int64_t first_scale,
              std::byte* out, EncodeTally::Figures& figures) const {
    const VectorKernels& kernels = vector_kernels();
    const auto count = static_cast<size_t>(range.count);
    const Buffer buffer(count * sizeof(float));
    auto* levels = buffer.as<float>();
    const auto for_each_block = [&](const auto& visit) {
      grid_.for_each_run(range, [&](int64_t at, size_t size, int64_t scale) {
        visit(at, size, params[static_cast<size_t>(scale - first_scale)]);
      });
    };
    const auto is_ordinary = [](const BlockParams& block) { return block.is_sound && block.factor != 0; };
    if (scheme_.codes == DType::float8_e4m3fn && stage_count(scheme_) == 1 && !floats_.previous &&
        std::ranges::all_of(params, is_ordinary)) {
      for_each_block([&](int64_t at, size_t size, const BlockParams& block) {
        kernels.encode_e4m3(stage_of(scheme_, block, 0), rounded(block.scale, scheme_.scales), values + at, out + at,
                            levels + at, size);
      });
      return figures.add(kernels.deviation(values, levels, count));
    }
    for (size_t stage = 0; stage < stage_count(scheme_); ++stage) {
      if (stage > 0) round_all(levels, count, scheme_.working);
      for_each_block([&](int64_t at, size_t size, const BlockParams& block) {
        kernels.map_values(stage_of(scheme_, block, stage), (stage == 0 ? values : levels) + at, levels + at, size);
      });
    }
    for_each_block([&](int64_t at, size_t size, const BlockParams& block) {
      if (is_ordinary(block)) return;
      figures.unsound += block.is_sound ? 0 : size;
      // torchao divides a block of zeros by zero, and keeps the NaN.
      for (size_t i = at; i < at + size; ++i)
        levels[i] = !block.is_sound ? 0 : values[i] == 0 ? -std::nanf("") : std::copysign(scheme_.high, values[i]);
    });
    CastTally ignored;
    if (is_floating(scheme_.codes)) {
      cast(DType::float32, buffer.data(), scheme_.codes, out, count, ignored);
    } else {
      kernels.narrow_codes(levels, out, count);
    }

    if (is_floating(scheme_.codes)) widen_codes(scheme_.codes, out, levels, count);
    if (floats_.previous) count_erased(*floats_.previous, range, values, levels, figures);
    for_each_block([&](int64_t at, size_t size, const BlockParams& block) {
      kernels.map_values({.shift = -block.zero_point, .factor = rounded(block.scale, scheme_.scales)}, levels + at,
                         levels + at, size);
    });
    figures.add(kernels.deviation(values, levels, count));
  }

  void count_erased(const Unquantized::Previous& previous, Range range, const float* values, const float* levels,
                    EncodeTally::Figures& figures) const {
    const Buffer old_values(bytes_of(range.count, DType::float32));
    const Buffer old_levels(old_values.size());
    // A change that the first rounding undoes is erased too.
    const Buffer exact(scheme_.input == DType::float32 ? 0 : old_values.size());
    if (exact.size() > 0) read_floats(floats_.values, range, exact.as<float>());
    read_floats(previous.values, range, old_values.as<float>());
    read_levels(previous.codes, range, old_levels.as<float>());
    figures.count_erased(old_values.as<float>(), exact.size() > 0 ? exact.as<float>() : values, old_levels.as<float>(),
                         levels, static_cast<size_t>(range.count));
  }

  BlockScheme scheme_;
  Unquantized floats_;
  BlockGrid grid_;
  std::mutex mutex_;
  std::condition_variable surveyed_;
  std::deque<LargeBand> large_bands_;  // This holds either all the bands or none.
};

/// Codes that are known to have scales.
struct BlockParts {
  Tensor codes;
  Tensor scales;
  std::optional<Tensor> zero_points;
};

void decode_piece(const BlockGrid& grid, const BlockParts& parts, Range range, float* out) {
  Range scales{INT64_MAX, 0};
  int64_t last = 0;
  grid.for_each_run(range, [&](int64_t /*at*/, size_t /*count*/, int64_t scale) {
    scales.first = std::min(scales.first, scale);
    last = std::max(last, scale);
  });
  scales.count = last + 1 - scales.first;
  std::vector<float> factors(static_cast<size_t>(scales.count));
  std::vector<float> zeros(factors.size());
  read_floats(parts.scales, scales, factors.data());
  if (parts.zero_points) read_floats(*parts.zero_points, scales, zeros.data());
  read_levels(parts.codes, range, out);
  // The kernel's clamp would lose a NaN.
  const bool is_ordinary = vector_kernels().extremes(out, static_cast<size_t>(range.count)).is_finite &&
                           vector_kernels().extremes(factors.data(), factors.size()).is_finite;
  grid.for_each_run(range, [&](int64_t at, size_t count, int64_t scale) {
    const ValueMap map{.shift = -zeros[static_cast<size_t>(scale - scales.first)],
                       .factor = factors[static_cast<size_t>(scale - scales.first)]};
    if (is_ordinary) return vector_kernels().map_values(map, out + at, out + at, count);
    for (float& value : std::span(out + at, count)) value = (value + map.shift) * map.factor;
  });
}

}  // namespace

Codes BlockCodec::encode(const Unquantized& floats) const {
  const auto encoder = std::make_shared<BlockEncoder>(scheme, floats);
  const std::string& name = floats.values.pieces.at(0).bytes->name();
  const auto params = [&](float BlockParams::* member) {
    return computed_tensor(
        name, DType::float32, BlockGrid::counts_of(floats.values.shape, scheme.block),
        [encoder, member](Range range, std::byte* out) { encoder->read_params(member, range, out); });
  };
  return {computed_tensor(name, scheme.codes, floats.values.shape,
                          [encoder](Range range, std::byte* out) { encoder->read_codes(range, out); }),
          params(&BlockParams::scale), params(&BlockParams::zero_point)};
}

bool BlockCodec::has_layout_of(const Codec& other) const {
  const auto* blocks = dynamic_cast<const BlockCodec*>(&other);
  const auto layout_of = [](const BlockScheme& own) {
    return std::tie(own.block, own.codes, own.scales, own.has_powers_of_two);
  };
  return blocks != nullptr && layout_of(scheme) == layout_of(blocks->scheme);
}

bool BlockCodec::follow(Recipe wanted, DType given_as) {
  if (wanted == scheme.recipe) return true;
  const bool follows_dtype = wanted == Recipe::torchao || wanted == Recipe::compressed_tensors;
  if ((!follows_dtype && !is_floating(scheme.codes)) || scheme.has_powers_of_two || scheme.fixed_zero.value_or(0) != 0)
    return false;
  scheme.recipe = wanted;
  scheme.input = DType::float32;
  scheme.working = follows_dtype && size_of(given_as) == 2 ? given_as : DType::float32;
  return true;
}

Tensor BlockCodec::decode(const Codes& codes) const {
  const BlockParts parts{codes.codes, codes.scales.value_or(Tensor()), codes.zero_points};
  return computed_tensor(parts.codes.pieces.at(0).bytes->name(), DType::float32, parts.codes.shape,
                         [grid = BlockGrid(parts.codes.shape, scheme.block), parts](Range range, std::byte* out) {
                           for (const Range piece : cut(range, kCodedElements)) {
                             const Buffer values(bytes_of(piece.count, DType::float32));
                             decode_piece(grid, parts, piece, values.as<float>());
                             std::memcpy(out + bytes_of(piece.first - range.first, DType::float32), values.data(),
                                         values.size());
                           }
                         });
}

}  // namespace pt2kit
