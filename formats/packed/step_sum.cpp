#include "formats/packed/step_sum.h"

#include <algorithm>
#include <utility>
#include "formats/numeric/element.h"
#include "formats/packed/steps.h"

namespace pt2kit {

void StepSum::add(const DecodedChunk& chunk) {
  const size_t count = chunk.steps.size() / width_;
  if (all_.empty() && listed_.size() + count > words_ / 16) {
    all_.resize(words_);
    for (const auto& [position, distance] : std::exchange(listed_, {})) all_[position] += distance;
  }
  const auto earlier = std::ssize(listed_);
  with_word(width_, [&]<typename T>(T) {
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t position = chunk.positions.empty() ? i : chunk.positions[i];
      const T distance = after_step(T{0}, load<T>(&chunk.steps[i * sizeof(T)]), false);
      if (all_.empty()) {
        listed_.emplace_back(position, distance);
      } else {
        all_[position] += distance;
      }
    }
  });
  std::inplace_merge(listed_.begin(), listed_.begin() + earlier, listed_.end());
}

DecodedChunk StepSum::total() {
  DecodedChunk sum;
  with_word(width_, [&]<typename T>(T) {
    std::vector<T> steps;
    const auto add_step = [&](size_t position, uint64_t distance, bool is_listed) {
      if (is_listed && static_cast<T>(distance) == 0) return;
      if (is_listed) sum.positions.push_back(static_cast<uint32_t>(position));
      steps.push_back(step_between(T{0}, static_cast<T>(distance), false));
    };
    const auto changed = std::ranges::count_if(all_, [](uint64_t distance) { return static_cast<T>(distance) != 0; });
    const bool is_listed = static_cast<size_t>(changed) * (sizeof(uint32_t) + sizeof(T)) < words_ * sizeof(T);
    for (size_t i = 0; i < all_.size(); ++i) add_step(i, all_[i], is_listed);
    for (size_t i = 0; i < listed_.size(); ++i) {
      const bool repeats = i + 1 < listed_.size() && listed_[i + 1].first == listed_[i].first;
      if (repeats) {
        listed_[i + 1].second += listed_[i].second;
      } else {
        add_step(listed_[i].first, listed_[i].second, true);
      }
    }
    const auto bytes = std::as_bytes(std::span(steps));
    sum.steps.assign(bytes.begin(), bytes.end());
  });
  return sum;
}

}  // namespace pt2kit
