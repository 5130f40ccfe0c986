#include "formats/packed/chunk_difference.h"

#include "formats/numeric/vector_kernels.h"
#include "formats/packed/steps.h"

namespace pt2kit {

ChunkDifference::ChunkDifference(DType dtype, Range chunk)
    : dtype_(dtype),
      chunk_(chunk),
      positions_((static_cast<size_t>(chunk.count * components_in(dtype)) + kDifferencesSlack) * sizeof(uint32_t)),
      steps_(bytes_of(chunk.count, dtype)) {}

void ChunkDifference::add(Range piece, const std::byte* before, const std::byte* after) {
  add_piece(piece, before, after, nullptr);
}

void ChunkDifference::add_and_update(Range piece, std::byte* before, const std::byte* after) {
  add_piece(piece, before, after, before);
}

void ChunkDifference::add_piece(Range piece, const std::byte* before, const std::byte* after, std::byte* updated) {
  const int64_t parts = components_in(dtype_);
  with_word(size_of(component_of(dtype_)),
            [&]<typename T>(T) { add_words<T>({piece.first * parts, piece.count * parts}, before, after, updated); });
}

template <typename T>
void ChunkDifference::add_words(Range words, const std::byte* before, const std::byte* after, std::byte* updated) {
  const VectorKernels& kernels = vector_kernels();
  const auto size = static_cast<size_t>(words.count);
  const auto first = static_cast<uint64_t>(words.first);
  const auto shift = static_cast<uint32_t>(words.first - chunk_.first * components_in(dtype_));
  const bool floating = is_floating(component_of(dtype_));
  uint32_t* const positions = positions_.as<uint32_t>() + count_;
  T* const steps = steps_.as<T>() + count_;

  const size_t found = kernels.find_differences(sizeof(T), before, after, size, positions);
  // The terms of unchanged words cancel, and summing all words by vectors is faster than summing many one by one.
  const bool is_dense = found > size / 4;
  const Buffer result(is_dense && updated == nullptr ? size * sizeof(T) : 0);
  if (result.size() > 0) updated = static_cast<std::byte*>(std::memcpy(result.data(), before, result.size()));
  uint64_t change = is_dense ? 0 - kernels.sum_tensor_terms(sizeof(T), before, size, first) : 0;
  // Each step and its term come from one read of the new word, so the delta is sound even if `after` changes meanwhile.
  for (size_t i = 0; i < found; ++i) {
    const size_t at = positions[i];
    const T old_word = load<T>(before + at * sizeof(T));
    const T new_word = load<T>(after + at * sizeof(T));
    positions[i] += shift;
    steps[i] = step_between(old_word, new_word, floating);
    if (!is_dense) change += tensor_checksum_term(first + at, new_word) - tensor_checksum_term(first + at, old_word);
    if (updated != nullptr) std::memcpy(updated + at * sizeof(T), &new_word, sizeof(T));
  }
  if (is_dense) change += kernels.sum_tensor_terms(sizeof(T), updated, size, first);
  count_ += found;
  checksum_change_ += change;
}

DecodedChunk ChunkDifference::listed() const {
  return {{positions_.as<uint32_t>(), positions_.as<uint32_t>() + count_},
          {steps_.data(), steps_.data() + count_ * size_of(component_of(dtype_))}};
}

CodedChunk ChunkDifference::encode(int64_t row_length) const {
  return encode_chunk(dtype_, {{positions_.as<uint32_t>(), count_}, steps_.data()}, chunk_, row_length);
}

}  // namespace pt2kit
