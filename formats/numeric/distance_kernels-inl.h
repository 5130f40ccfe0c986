// The loops of `distance_between`. vector_kernels.cpp includes this once for each instruction set, inside its
// namespace.

struct SquareLanes {
  hn::Vec<Floats> change;
  hn::Vec<Floats> old;

  HWY_INLINE void add(WordVector before, WordVector after) {
    const auto moved = hn::Sub(as_floats(after), as_floats(before));
    change = hn::MulAdd(moved, moved, change);
    old = hn::MulAdd(as_floats(before), as_floats(before), old);
  }
};

/// A word holds one float32, or two bfloat16.
template <bool kHasHalves>
HWY_INLINE SquareSums sum_squares_of(const std::byte* before, const std::byte* after, size_t size) {
  constexpr size_t kAhead = 4096;  // The processor's own prefetch stops at each page.
  const size_t stride = hn::Lanes(Words()) * sizeof(uint32_t);
  SquareLanes first{hn::Zero(Floats()), hn::Zero(Floats())};
  SquareLanes second = first;
  WordVector differences = hn::Zero(Words());
  const auto add = [&](size_t at, SquareLanes& sums) HWY_ATTR {
    __builtin_prefetch(before + at + kAhead, 0, 2);
    __builtin_prefetch(after + at + kAhead, 0, 2);
    const WordVector old = load_codes<uint32_t>(before + at);
    const WordVector next = load_codes<uint32_t>(after + at);
    differences = hn::Or(differences, hn::Xor(old, next));
    if (!kHasHalves) return sums.add(old, next);
    first.add(hn::ShiftLeft<16>(old), hn::ShiftLeft<16>(next));
    second.add(hn::And(old, words(0xFFFF0000)), hn::And(next, words(0xFFFF0000)));
  };
  size_t done = 0;
  for (; done + 2 * stride <= size; done += 2 * stride) {
    add(done, first);
    add(done + stride, second);
  }
  return {.bytes_done = done,
          .change = hn::GetLane(hn::SumOfLanes(Floats(), hn::Add(first.change, second.change))),
          .old = hn::GetLane(hn::SumOfLanes(Floats(), hn::Add(first.old, second.old))),
          .differ = !hn::AllTrue(Words(), hn::Eq(differences, hn::Zero(Words())))};
}

SquareSums sum_squares_for_target(bool is_bfloat16, const std::byte* before, const std::byte* after, size_t size) {
  return is_bfloat16 ? sum_squares_of<true>(before, after, size) : sum_squares_of<false>(before, after, size);
}
