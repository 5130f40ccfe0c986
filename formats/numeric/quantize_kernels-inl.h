// The loops of quantization. vector_kernels.cpp includes this once for each instruction set, inside its namespace.

using OneFloat = hn::CappedTag<float, 1>;

Extremes extremes_for_target(const float* values, size_t count) {
  const Floats tag;
  Extremes found;
  auto low = hn::Set(tag, found.min);
  auto high = hn::Set(tag, found.max);
  auto spoilt = hn::Zero(tag);  // Only a value that is not finite differs from itself.
  size_t i = 0;
  for (; i + hn::Lanes(tag) <= count; i += hn::Lanes(tag)) {
    const auto value = hn::LoadU(tag, values + i);
    low = hn::Min(low, value);
    high = hn::Max(high, value);
    spoilt = hn::Or(spoilt, hn::Sub(value, value));
  }
  found = {hn::GetLane(hn::MinOfLanes(tag, low)), hn::GetLane(hn::MaxOfLanes(tag, high)),
           hn::AllTrue(tag, hn::Eq(spoilt, hn::Zero(tag)))};
  for (; i < count; ++i) found.merge({values[i], values[i], float_magnitude_bits(values[i]) < kFloatInfinity});
  return found;
}

template <typename Tag>
HWY_INLINE size_t map_vectors(Tag tag, const ValueMap map, const float* in, float* out, size_t first, size_t count) {
  for (; first + hn::Lanes(tag) <= count; first += hn::Lanes(tag)) {
    auto value = hn::Add(hn::LoadU(tag, in + first), hn::Set(tag, map.shift));
    value = map.divides ? hn::Div(value, hn::Set(tag, map.factor)) : hn::Mul(value, hn::Set(tag, map.factor));
    value = hn::Add(value, hn::Set(tag, map.before));
    if (map.rounds) value = hn::Round(value);
    value = hn::Add(value, hn::Set(tag, map.after));
    hn::StoreU(hn::Min(hn::Max(value, hn::Set(tag, map.low)), hn::Set(tag, map.high)), tag, out + first);
  }
  return first;
}

void map_values_for_target(const ValueMap& map, const float* in, float* out, size_t count) {
  map_vectors(OneFloat(), map, in, out, map_vectors(Floats(), map, in, out, 0, count), count);
}

/// Returns the magnitudes `size` rounded to a small float format, and sets `code` to their codes without a sign.
template <int kMantissaBits, int kLeastNormalExponent, typename Tag>
HWY_INLINE hn::Vec<Tag> round_to_minifloat(Tag tag, hn::Vec<Tag> size, hn::Vec<hn::RebindToSigned<Tag>>& code) {
  constexpr int kDroppedBits = 23 - kMantissaBits;
  const hn::RebindToSigned<Tag> words;
  const auto least = hn::Set(words, (127 + kLeastNormalExponent) << 23);
  const auto exponent = hn::Max(hn::And(hn::BitCast(words, size), hn::Set(words, 0x7F800000)), least);
  // The last place of `large` is the distance between two codes, so adding `large` rounds to even.
  const auto large = hn::Add(exponent, hn::Set(words, kDroppedBits << 23));
  const auto sum = hn::Add(size, hn::BitCast(tag, large));
  code = hn::Add(hn::Sub(hn::BitCast(words, sum), large), hn::ShiftRight<kDroppedBits>(hn::Sub(exponent, least)));
  return hn::Sub(sum, hn::BitCast(tag, large));
}

template <typename Tag>
HWY_INLINE size_t e4m3_vectors(Tag tag, const ValueMap map, float scale, const float* in, std::byte* codes,
                               float* decoded, size_t first, size_t count) {
  const hn::RebindToSigned<Tag> words;
  const hn::Rebind<uint8_t, Tag> bytes;
  for (; first + hn::Lanes(tag) <= count; first += hn::Lanes(tag)) {
    auto value = hn::LoadU(tag, in + first);
    value = map.divides ? hn::Div(value, hn::Set(tag, map.factor)) : hn::Mul(value, hn::Set(tag, map.factor));
    value = hn::Add(value, hn::Set(tag, map.before));
    const auto size = hn::Min(hn::Abs(value), hn::Set(tag, map.high));
    hn::Vec<hn::RebindToSigned<Tag>> code;
    const auto rounded = round_to_minifloat<3, -6>(tag, size, code);
    const auto sign = hn::And(hn::ShiftRight<24>(hn::BitCast(words, value)), hn::Set(words, 0x80));
    hn::StoreU(hn::DemoteTo(bytes, hn::Or(code, sign)), bytes, reinterpret_cast<uint8_t*>(codes) + first);
    hn::StoreU(hn::Mul(hn::CopySignToAbs(rounded, value), hn::Set(tag, scale)), tag, decoded + first);
  }
  return first;
}

void encode_e4m3_for_target(const ValueMap& map, float scale, const float* in, std::byte* codes, float* decoded,
                            size_t count) {
  e4m3_vectors(OneFloat(), map, scale, in, codes, decoded,
               e4m3_vectors(Floats(), map, scale, in, codes, decoded, 0, count), count);
}

using GroupFloats = hn::CappedTag<float, 16>;

void group_peaks_for_target(const float* values, size_t group, float* peaks, size_t count) {
  const GroupFloats tag;
  const hn::RebindToSigned<GroupFloats> words;  // As integers, NaNs are the largest magnitudes.
  for (size_t index = 0; index < count; ++index, values += group) {
    auto peak = hn::Zero(words);
    for (size_t i = 0; i < group; i += hn::Lanes(tag))
      peak = hn::Max(peak, hn::BitCast(words, hn::Abs(hn::LoadU(tag, values + i))));
    peaks[index] = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(words, peak)));
  }
}

void scale_groups_for_target(const float* in, const float* factors, size_t group, bool divides, float* out,
                             size_t count) {
  const GroupFloats tag;
  for (size_t first = 0; first < count; first += group) {
    const auto factor = hn::Set(tag, *factors++);
    for (size_t i = first; i < first + group; i += hn::Lanes(tag)) {
      const auto value = hn::LoadU(tag, in + i);
      hn::StoreU(divides ? hn::Div(value, factor) : hn::Mul(value, factor), tag, out + i);
    }
  }
}

template <typename Tag>
HWY_INLINE size_t e2m1_vectors(Tag tag, float* values, uint8_t* codes, size_t first, size_t count) {
  const hn::RebindToSigned<Tag> words;
  const hn::Rebind<uint8_t, Tag> bytes;
  for (; first + hn::Lanes(tag) <= count; first += hn::Lanes(tag)) {
    const auto value = hn::LoadU(tag, values + first);
    const auto size = hn::IfThenElseZero(hn::Eq(value, value), hn::Min(hn::Abs(value), hn::Set(tag, 6)));
    hn::Vec<hn::RebindToSigned<Tag>> code;
    const auto rounded = round_to_minifloat<1, 0>(tag, size, code);
    // Only a value below 0 gets a sign, so -0 gets none.
    const auto sign =
        hn::And(hn::BitCast(words, hn::VecFromMask(tag, hn::Lt(value, hn::Zero(tag)))), hn::Set(words, 8));
    hn::StoreU(hn::DemoteTo(bytes, hn::Or(code, sign)), bytes, codes + first);
    hn::StoreU(hn::CopySignToAbs(rounded, value), tag, values + first);
  }
  return first;
}

void encode_e2m1_for_target(float* values, std::byte* codes, size_t count) {
  std::array<uint8_t, 1024> halves;
  for (size_t first = 0; first < count; first += halves.size()) {
    const size_t size = std::min(halves.size(), count - first);
    e2m1_vectors(OneFloat(), values + first, halves.data(),
                 e2m1_vectors(Floats(), values + first, halves.data(), 0, size), size);
    for (size_t i = 0; i < size / 2; ++i) codes[first / 2 + i] = std::byte(halves[2 * i] | halves[2 * i + 1] << 4);
  }
}

// The compiler vectorizes the next three functions.
void widen_bfloat16_for_target(const uint16_t* HWY_RESTRICT in, float* HWY_RESTRICT out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = std::bit_cast<float>(uint32_t{in[i]} << 16);
}

void narrow_codes_for_target(const float* HWY_RESTRICT in, std::byte* HWY_RESTRICT out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = static_cast<std::byte>(static_cast<int32_t>(in[i]));
}

void widen_codes_for_target(const std::byte* HWY_RESTRICT in, bool is_signed, float* HWY_RESTRICT out, size_t count) {
  const int32_t sign = is_signed ? 128 : 0;
  for (size_t i = 0; i < count; ++i) out[i] = static_cast<float>((static_cast<int32_t>(in[i]) ^ sign) - sign);
}

Deviation deviation_for_target(const float* exact, const float* found, size_t count) {
  const Floats tag;
  auto largest = hn::Zero(tag);
  auto squares = hn::Zero(tag);
  auto squares_of_exact = hn::Zero(tag);
  size_t i = 0;
  for (; i + hn::Lanes(tag) <= count; i += hn::Lanes(tag)) {
    const auto value = hn::LoadU(tag, exact + i);
    const auto error = hn::Abs(hn::Sub(hn::LoadU(tag, found + i), value));
    largest = hn::Max(largest, error);
    squares = hn::Add(squares, hn::Mul(error, error));
    squares_of_exact = hn::Add(squares_of_exact, hn::Mul(value, value));
  }
  Deviation sum{hn::GetLane(hn::MaxOfLanes(tag, largest)), hn::GetLane(hn::SumOfLanes(tag, squares)),
                hn::GetLane(hn::SumOfLanes(tag, squares_of_exact))};
  for (; i < count; ++i) {
    const float error = std::abs(found[i] - exact[i]);
    sum = {std::max(sum.largest, error), sum.squares + error * error, sum.squares_of_exact + exact[i] * exact[i]};
  }
  return sum;
}
