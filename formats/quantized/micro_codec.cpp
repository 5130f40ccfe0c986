#include "formats/quantized/micro_codec.h"

#include <cmath>
#include "formats/io/buffer.h"
#include "formats/numeric/cast.h"
#include "formats/tensor/computed.h"

namespace pt2kit {
namespace {

using Format = MicroScheme::Format;

constexpr float kLargestE2m1 = 6;
constexpr float kLargestE4m3 = 448;
constexpr int kExponentBias = 127;

Buffer floats_for(int64_t count) { return Buffer(bytes_of(count, DType::float32)); }

void cast_all(DType from, const void* in, DType to, void* out, size_t count) {
  CastTally ignored;
  cast(from, static_cast<const std::byte*>(in), to, static_cast<std::byte*>(out), count, ignored);
}

/// The number that each group's codes are multiplied by, from the group's stored byte.
void widen_scales(const MicroScheme& scheme, const std::byte* stored, float global_scale, std::span<float> out) {
  if (scheme.format != Format::nvfp4)
    return cast_all(DType::float8_e8m0fnu, stored, DType::float32, out.data(), out.size());
  cast_all(DType::float8_e4m3fn, stored, DType::float32, out.data(), out.size());
  for (float& scale : out) scale = scheme.recipe == Recipe::modelopt ? scale * global_scale : scale / global_scale;
}

/// Reads the codes of some whole groups, as the small floats that they are.
void read_micro_levels(const MicroScheme& scheme, const Tensor& codes, Range values, float* out) {
  const Buffer bytes(static_cast<size_t>(values.count / scheme.codes_per_byte()));
  codes.read({values.first / scheme.codes_per_byte(), static_cast<int64_t>(bytes.size())}, bytes.data());
  if (scheme.format == Format::mxfp8) return cast_all(codes.dtype, bytes.data(), DType::float32, out, bytes.size());
  static constexpr std::array<float, 16> kLevels{0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
  for (size_t i = 0; i < bytes.size(); ++i) {
    out[2 * i] = kLevels[bytes.as<uint8_t>()[i] & 15];
    out[2 * i + 1] = kLevels[bytes.as<uint8_t>()[i] >> 4];
  }
}

/// A tensor with `per_group` elements for each group. `make(groups, out)` writes those of a few whole groups.
template <typename Make>
Tensor tensor_by_groups(const Tensor& like, DType dtype, Shape shape, int64_t per_group, int64_t group,
                        const Make& make) {
  const auto read = [=](Range range, std::byte* out) {
    const int64_t first = range.first / per_group;
    for (const Range groups : cut({first, divide_up(range.end(), per_group) - first}, kCodedElements / group)) {
      const Range made{groups.first * per_group, groups.count * per_group};
      const Range wanted = intersect(made, range);
      const Buffer all(bytes_of(made.count, dtype));
      make(groups, all.data());
      std::memcpy(out + bytes_of(wanted.first - range.first, dtype),
                  all.data() + bytes_of(wanted.first - made.first, dtype), bytes_of(wanted.count, dtype));
    }
  };
  return computed_tensor(like.pieces.at(0).bytes->name(), dtype, std::move(shape), read);
}

class MicroEncoder {
 public:
  MicroEncoder(const MicroScheme& scheme, Unquantized floats) : scheme_(scheme), floats_(std::move(floats)) {}

  void read_scales(Range groups, std::byte* out) const {
    choose_scales(groups, floats_for(groups.count * scheme_.group()).as<float>(), out);
  }

  void read_codes(Range groups, std::byte* out) const {
    const VectorKernels& kernels = vector_kernels();
    const Range range = values_of(groups);
    const auto count = static_cast<size_t>(range.count);
    const auto group = static_cast<size_t>(scheme_.group());
    const Buffer values = floats_for(range.count);
    const Buffer stored(static_cast<size_t>(groups.count));
    EncodeTally::Figures figures{.unsound = choose_scales(groups, values.as<float>(), stored.data())};
    std::vector<float> scales(stored.size());
    widen_scales(scheme_, stored.data(), global_scale(), scales);

    const Buffer buffer = floats_for(range.count);
    auto* const levels = buffer.as<float>();
    const bool is_modelopt = scheme_.recipe == Recipe::modelopt;
    kernels.scale_groups(values.as<float>(), scales.data(), group, true, levels, count);
    if (scheme_.format != Format::nvfp4 && !is_modelopt) round_all(levels, count, scheme_.working);
    if (scheme_.format == Format::mxfp8) {
      // compressed-tensors adds a zero point of 0, which turns -0 into 0.
      kernels.encode_e4m3({.before = is_modelopt ? -0.0F : 0.0F, .high = kLargestE4m3}, 1, levels, out, levels, count);
    } else {
      kernels.encode_e2m1(levels, out, count);
    }
    if (floats_.previous) count_erased(*floats_.previous, range, levels, figures);
    kernels.scale_groups(levels, scales.data(), group, false, levels, count);
    figures.add(kernels.deviation(values.as<float>(), levels, count));
    floats_.tally->add(figures);
  }

 private:
  Range values_of(Range groups) const { return {groups.first * scheme_.group(), groups.count * scheme_.group()}; }
  float global_scale() const { return scheme_.format == Format::nvfp4 ? floats_.global_scale() : 1; }

  /// Reads some groups into `values`, and gives each its byte of scale. Returns how many values have no sound scale.
  uint64_t choose_scales(Range groups, float* values, std::byte* out) const {
    std::vector<float> peaks(static_cast<size_t>(groups.count));
    read_rounded(floats_.values, values_of(groups), scheme_.working, values);
    vector_kernels().group_peaks(values, static_cast<size_t>(scheme_.group()), peaks.data(), peaks.size());
    // compressed-tensors rounds a peak to a power of two, which from 1.75 times the last one on is infinite.
    const bool rounds_up = scheme_.format != Format::nvfp4 && scheme_.recipe != Recipe::modelopt;
    const float limit = !rounds_up ? INFINITY : scheme_.working == DType::float16 ? 0x1.cp15F : 0x1.cp127F;
    uint64_t unsound = 0;
    for (float& peak : peaks) {
      unsound += peak < limit ? 0 : static_cast<uint64_t>(scheme_.group());
      peak = peak < limit ? peak : 0;
    }
    if (scheme_.format == Format::nvfp4) {
      choose_small_floats(peaks, out);
    } else {
      std::ranges::transform(peaks, out, [&](float peak) { return std::byte(exponent_for(peak) + kExponentBias); });
    }
    return unsound;
  }

  void choose_small_floats(std::span<float> peaks, std::byte* out) const {
    const float global = global_scale();
    if (scheme_.recipe == Recipe::modelopt) {
      for (float& peak : peaks) {
        const float scale = peak == 0 ? 0 : peak / (kLargestE2m1 * global);
        peak = scale == 0 ? 1 : std::clamp(scale, 0x1p-9F, kLargestE4m3);
      }
    } else {
      for (float& peak : peaks) peak /= kLargestE2m1;
      round_all(peaks.data(), peaks.size(), scheme_.working);
      for (float& peak : peaks) peak = std::min(peak * global, kLargestE4m3);
    }
    cast_all(DType::float32, peaks.data(), DType::float8_e4m3fn, out, peaks.size());
    constexpr std::byte kOneEighth{0x20};  // compressed-tensors' scale for a group whose own scale rounds to 0.
    std::replace(out, out + peaks.size(), std::byte{0}, kOneEighth);
  }

  int exponent_for(float peak) const {
    if (scheme_.recipe == Recipe::modelopt) {
      const float scale = peak / kLargestE4m3;
      return scale > 0 ? std::max(static_cast<int>(std::ceil(std::log2(scale))), -kExponentBias) : -kExponentBias;
    }
    // The peak is rounded in the bits of the model's dtype. Below float16's normal numbers those give 0, or its least.
    if (scheme_.working == DType::float16 && peak < 0x1p-14F) {
      if (peak < 0x1.8p-15F) return 0;
      peak = 0x1p-14F;
    }
    const auto power = static_cast<int>((std::bit_cast<uint32_t>(peak) + (1U << 21)) >> 23) - kExponentBias;
    return std::max(power - (scheme_.format == Format::mxfp8 ? 8 : 2), -kExponentBias);
  }

  void count_erased(const Unquantized::Previous& previous, Range range, const float* levels,
                    EncodeTally::Figures& figures) const {
    const Buffer old_values = floats_for(range.count);
    const Buffer old_levels = floats_for(range.count);
    const Buffer exact = floats_for(range.count);
    read_rounded(floats_.values, range, DType::float32, exact.as<float>());
    read_rounded(previous.values, range, DType::float32, old_values.as<float>());
    read_micro_levels(scheme_, previous.codes, range, old_levels.as<float>());
    figures.count_erased(old_values.as<float>(), exact.as<float>(), old_levels.as<float>(), levels,
                         static_cast<size_t>(range.count));
  }

  MicroScheme scheme_;
  Unquantized floats_;
};

}  // namespace

Codes MicroCodec::encode(const Unquantized& floats) const {
  const auto encoder = std::make_shared<const MicroEncoder>(scheme_, floats);
  const Tensor& values = floats.values;
  const auto shape_of = [&](Part part) {
    return BlockGrid::counts_of(values.shape, values_per_element(part, values.shape));
  };
  const int64_t group = scheme_.group();
  Codes codes{tensor_by_groups(values, scheme_.format == Format::mxfp8 ? DType::float8_e4m3fn : DType::uint8,
                               shape_of(Part::codes), group / scheme_.codes_per_byte(), group,
                               [encoder](Range groups, std::byte* out) { encoder->read_codes(groups, out); }),
              tensor_by_groups(values, scheme_.scales, shape_of(Part::scales), 1, group,
                               [encoder](Range groups, std::byte* out) { encoder->read_scales(groups, out); })};
  if (scheme_.format == Format::nvfp4) codes.global_scale = computed_scalar(floats.global_scale);
  return codes;
}

Tensor MicroCodec::decode(const Codes& codes) const {
  Shape shape = codes.codes.shape;
  shape.back() *= scheme_.codes_per_byte();
  const auto make = [scheme = scheme_, codes](Range groups, std::byte* out) {
    float global_scale = 1;
    if (codes.global_scale) read_rounded(*codes.global_scale, {0, 1}, DType::float32, &global_scale);
    const Buffer stored(static_cast<size_t>(groups.count));
    codes.scales.value_or(Tensor()).read(groups, stored.data());
    std::vector<float> scales(stored.size());
    widen_scales(scheme, stored.data(), global_scale, scales);
    const auto group = static_cast<size_t>(scheme.group());
    auto* const levels = reinterpret_cast<float*>(out);
    read_micro_levels(scheme, codes.codes, {groups.first * scheme.group(), groups.count * scheme.group()}, levels);
    vector_kernels().scale_groups(levels, scales.data(), group, false, levels, scales.size() * group);
  };
  return tensor_by_groups(codes.codes, DType::float32, std::move(shape), scheme_.group(), scheme_.group(), make);
}

bool MicroCodec::has_layout_of(const Codec& other) const {
  const auto* micro = dynamic_cast<const MicroCodec*>(&other);
  // NVFP4 layouts differ by recipe: ModelOpt's global scale is the reciprocal of compressed-tensors'.
  return micro != nullptr && micro->scheme_.format == scheme_.format && micro->scheme_.scales == scheme_.scales &&
         (scheme_.format != Format::nvfp4 || micro->scheme_.recipe == scheme_.recipe);
}

bool MicroCodec::follow(Recipe wanted, DType /*given_as*/) {
  const bool has_two_makers = scheme_.format == Format::mxfp8;
  if (has_two_makers && (wanted == Recipe::compressed_tensors || wanted == Recipe::modelopt)) scheme_.recipe = wanted;
  return scheme_.recipe == wanted;
}

float MicroCodec::global_scale_for(float peak) const {
  constexpr float kLargestProduct = kLargestE2m1 * kLargestE4m3;
  peak = rounded(peak, scheme_.working);
  if (scheme_.recipe == Recipe::modelopt) return peak / kLargestProduct;
  // PyTorch divides a number by a tensor as the tensor's reciprocal times the number.
  const float scale = rounded(rounded(1 / peak, scheme_.working) * kLargestProduct, scheme_.working);
  return std::isfinite(scale) && scale > 0 ? scale : 1;
}

float MicroCodec::peak_for(float global_scale) const {
  return kLargestE2m1 * kLargestE4m3 * (scheme_.recipe == Recipe::modelopt ? global_scale : 1 / global_scale);
}

}  // namespace pt2kit
