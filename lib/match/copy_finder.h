#pragma once

#include <map>

#include "formats/tensor/tensor.h"

namespace pt2kit {

/// Guesses from their values which tensors are tied. No other code guesses a tie, and this class is asked only where
/// the storage, the config and the graph say nothing.
class CopyFinder {
 public:
  /// Adds a candidate. `tensors` are its values, or the parts of a delta for it. Nothing is read yet.
  void add(size_t key, std::vector<Tensor> tensors);
  /// Adds a candidate whose values were rounded, as by quantizing, perhaps to fewer than 8 bits.
  void add_rounded(size_t key, Tensor decoded, bool has_few_bits);

  /// The keys of the candidates that hold the same as `tensors`. Values that are all alike are a copy of nothing, since
  /// every fresh bias is zeros and every fresh norm is ones.
  std::vector<size_t> copies_of(std::vector<Tensor> tensors);

 private:
  struct Candidate {
    size_t key;
    std::vector<Tensor> tensors;
    bool has_few_bits = false;
  };
  using Kind = std::pair<DType, Shape>;

  std::vector<size_t> search(const std::vector<Tensor>& tensors);

  std::map<Kind, std::vector<Candidate>> unread_;
  std::multimap<std::string, Candidate> by_opening_;
  std::multimap<std::string, size_t> by_alias_;
  std::multimap<Shape, Candidate> rounded_;
};

/// Whether the first row of `part` appears somewhere in `whole`, as it does after `torch.cat`.
bool appears_within(const Tensor& part, const Tensor& whole);

}  // namespace pt2kit
