#pragma once

#include <functional>
#include "formats/pt2/graph/program.h"
#include "formats/quantized/codec.h"

namespace pt2kit {

/// A stored tensor that belongs to a quantized weight.
struct QuantizedPart {
  enum class Role : uint8_t {
    codes,
    scales,
    zero_points,
    global_scale,
    shape,   // The weight's shape, which compressed-tensors stores beside packed integers.
    floats,  // The floats that the weight was quantized from, which PT2E leaves behind.
    other,   // Of a scheme that we do not know.
  };

  Role role = Role::codes;
  size_t index = 0;  // The part's index in the set where it was found.
  std::string name;
  Tensor values;  // The values have no pieces if the part is a placeholder.
  /// The part's layout in its buffer, if it is one table of a buffer. `values` are then the table's.
  std::optional<Layout> window = {};

  /// Whether the part is of the weight as a whole, so that no element of it belongs to some of the values.
  bool is_of_whole() const { return role == Role::global_scale || role == Role::shape; }
  /// The codec's word for a part that holds codes, scales or zero points.
  Codec::Part coded_as() const {
    return role == Role::codes    ? Codec::Part::codes
           : role == Role::scales ? Codec::Part::scales
                                  : Codec::Part::zero_points;
  }
};

/// A scale that is a number in the graph.
struct GraphScale {
  double scale = 1;
  int64_t zero_point = 0;
  std::vector<const Node*> nodes = {};
};

/// One tensor under its float name, which is stored as codes and scales.
struct QuantizedWeight {
  using Study = std::function<void(const QuantizedWeight&, Codec&)>;

  std::string name;
  std::string scheme;  // The scheme in words.
  Shape shape;
  /// The first part holds the codes. Any further codes are copies.
  std::vector<QuantizedPart> parts;
  /// The codec is null for a scheme that pt2kit does not know.
  std::shared_ptr<Codec> codec = {};
  /// The library that the file names, if it names one.
  std::string recipe = {};
  /// The reason why the weight takes no floats, though it may be decoded.
  std::string refusal = {};
  std::string second_name = {};
  std::string model = {};
  /// Tensors of the set that no float model has: the scales of activations, and what describes a buffer of tables.
  std::vector<size_t> accessories = {};
  bool is_calibrated = false;
  /// The weights that have one such key are fused by engines, so they may share a global scale.
  std::string fusion = {};
  std::optional<GraphScale> graph_scale = {};
  /// Before floats are encoded, each study gives a copy of the codec some settings that only the stored values show.
  std::vector<Study> studies = {};
  /// The decoded values in float32. A placeholder has none, and nor has a weight of an unknown scheme.
  std::optional<Tensor> values = {};

  bool is_known() const { return codec != nullptr; }
  /// The part with this role, or null if the weight has none.
  const QuantizedPart* part(QuantizedPart::Role role) const;
  /// The weight's codes, with the stored parts as `read` gives them, and `in_graph` for a scale that the graph holds.
  Codes codes_from(const std::function<Tensor(const QuantizedPart&)>& read,
                   const std::optional<GraphScale>& in_graph) const;
  Codes stored_codes() const { return codes_from(&QuantizedPart::values, graph_scale); }
  Tensor decode(const Codes& codes) const { return codec->decode(codes); }
  /// Whether the other weight's codes and scales mean the same in this weight.
  bool has_layout_of(const QuantizedWeight& other) const;
};

using QuantizedWeights = std::vector<std::shared_ptr<const QuantizedWeight>>;

/// All the values of a small tensor. A placeholder gives none.
std::vector<double> numbers_of(const Tensor& tensor, int64_t most = INT64_MAX);

}  // namespace pt2kit
