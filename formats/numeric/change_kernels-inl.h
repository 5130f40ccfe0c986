// The loops that find and sum changes. vector_kernels.cpp includes this file once for each instruction set.

template <typename T>
size_t find_differences_of(const std::byte* a, const std::byte* b, size_t count, uint32_t* positions) {
  constexpr size_t kGroup = 64;
  constexpr size_t kLineBytes = 64;
  constexpr size_t kAheadBytes = 2048;
  const hn::CappedTag<T, kGroup> tag;
  const size_t lanes = hn::Lanes(tag);
  size_t found = 0;
  size_t first = 0;
  for (; first + kGroup <= count; first += kGroup) {
    // The processor's own prefetch stops at each page.
    for (size_t at = 0; at < kGroup * sizeof(T); at += kLineBytes) {
      __builtin_prefetch(a + first * sizeof(T) + at + kAheadBytes);
      __builtin_prefetch(b + first * sizeof(T) + at + kAheadBytes);
    }
    uint64_t differing = 0;
    for (size_t i = 0; i < kGroup; i += lanes) {
      const auto words_of = [&](const std::byte* side)
                                HWY_ATTR { return hn::LoadU(tag, reinterpret_cast<const T*>(side) + first + i); };
      uint64_t bits = 0;
      hn::StoreMaskBits(tag, hn::Not(hn::Eq(words_of(a), words_of(b))), reinterpret_cast<uint8_t*>(&bits));
      differing |= bits << i;
    }
    // The first few positions are written whether they exist or not, since a branch on sparse changes cannot be
    // predicted.
    uint32_t* next = positions + found;
    found += static_cast<size_t>(std::popcount(differing));
    do {
      for (size_t i = 0; i < kDifferencesSlack; ++i, differing &= differing - 1)
        *next++ = static_cast<uint32_t>(first) + static_cast<uint32_t>(std::countr_zero(differing));
    } while (differing != 0);
  }
  for (; first < count; ++first) {
    if (load_element(a, first, sizeof(T)) != load_element(b, first, sizeof(T)))
      positions[found++] = static_cast<uint32_t>(first);
  }
  return found;
}

size_t differences_for_target(size_t width, const std::byte* a, const std::byte* b, size_t count, uint32_t* positions) {
  switch (width) {
    case 1: return find_differences_of<uint8_t>(a, b, count, positions);
    case 2: return find_differences_of<uint16_t>(a, b, count, positions);
    case 4: return find_differences_of<uint32_t>(a, b, count, positions);
    default: return find_differences_of<uint64_t>(a, b, count, positions);
  }
}

// The compiler vectorizes the next two loops as they stand.

template <typename T>
uint64_t sum_tensor_terms_of(const std::byte* words, size_t count, uint64_t first_position) {
  uint64_t sum = 0;
  for (size_t i = 0; i < count; ++i) {
    T word = 0;
    std::memcpy(&word, words + i * sizeof(T), sizeof(T));
    sum += tensor_checksum_term(first_position + i, word);
  }
  return sum;
}

uint64_t sum_memory_terms_for_target(const std::byte* cells, size_t count, uint32_t first_cell) {
  uint64_t sum = 0;
  for (size_t i = 0; i < count; ++i) {
    uint32_t word = 0;
    std::memcpy(&word, cells + i * sizeof(word), sizeof(word));
    sum += uint64_t{memory_key(first_cell++)} * word;
  }
  return sum;
}

uint64_t sum_tensor_terms_for_target(size_t width, const std::byte* words, size_t count, uint64_t first_position) {
  switch (width) {
    case 1: return sum_tensor_terms_of<uint8_t>(words, count, first_position);
    case 2: return sum_tensor_terms_of<uint16_t>(words, count, first_position);
    case 4: return sum_tensor_terms_of<uint32_t>(words, count, first_position);
    default: return sum_tensor_terms_of<uint64_t>(words, count, first_position);
  }
}
