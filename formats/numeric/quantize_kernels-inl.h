// The loops of quantization. vector_kernels.cpp includes this once for each instruction set, inside its namespace.

using OneFloat = hn::CappedTag<float, 1>;

Extremes extremes_for_target(const float* values, size_t count) {
  const Floats tag;
  Extremes found;
  auto low = hn::Set(tag, found.min);
  auto high = hn::Set(tag, found.max);
  auto spoilt = hn::Zero(tag);  // Only what is not finite differs from itself.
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

// The compiler vectorizes these two.
void narrow_steps_for_target(const float* HWY_RESTRICT in, std::byte* HWY_RESTRICT out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = static_cast<std::byte>(static_cast<int32_t>(in[i]));
}

void widen_steps_for_target(const std::byte* HWY_RESTRICT in, bool is_signed, float* HWY_RESTRICT out, size_t count) {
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
