#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>
#include "formats/checkpoint/tensor_set.h"

namespace pt2kit {

using NameSet = std::unordered_set<std::string>;

/// Whether a dtype has few enough bits to be codes, which mean nothing without their scale.
inline bool is_narrow(DType dtype) { return size_of(dtype) == 1 && dtype != DType::boolean; }
/// Whether a dtype is narrow, or is a word that several codes are packed into.
inline bool could_be_codes(DType dtype) { return is_narrow(dtype) || dtype == DType::int32; }
/// Whether a cast between two dtypes would be wrong for a tensor that has a scale.
bool cast_needs_scale(DType from, DType to);
/// Whether a tensor could hold one scale for all of `scaled`, or one for each channel, group or block of it.
bool could_scale(DType dtype, const Shape& shape, const Shape& scaled);

/// Finds scales in a set that has no graph. It looks at the names that the file has, since a map could hide one.
class ScaleFinder {
 public:
  /// `taken` are the tensors that a target has a use for. All arguments must outlive the finder, which reads them on
  /// first use.
  explicit ScaleFinder(const TensorSet& set, std::vector<const NamedTensor*> taken = {})
      : set_(set), taken_(std::move(taken)) {}

  /// The tensor whose name says that it is the item's scale, whatever else is known of it. Returns "" if there is none.
  std::string named_scale_of(const NamedTensor& item) const;
  /// The named scale, or else a tensor of the item's module that could scale the item, is no weight or bias, and is not
  /// taken.
  std::string scale_of(const NamedTensor& item) const;
  /// A scale that would stay behind if the tensor were taken as it is.
  std::string dropped_scale_of(const NamedTensor& item) const;

 private:
  struct Index {
    std::unordered_map<std::string_view, const NamedTensor*> by_name;
    /// Each module's tensors, smallest first.
    std::unordered_map<std::string_view, std::vector<const NamedTensor*>> by_module;
    NameSet taken;
  };

  const Index& index() const;
  /// The stored tensors that `item` is made from.
  std::vector<const NamedTensor*> parts_of(const NamedTensor& item) const;
  std::string neighbour_of(const NamedTensor& item, bool is_taken) const;

  const TensorSet& set_;
  std::vector<const NamedTensor*> taken_;
  mutable std::optional<Index> index_;
};

}  // namespace pt2kit
