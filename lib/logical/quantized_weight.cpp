#include "lib/logical/quantized_weight.h"

#include <algorithm>
#include "formats/numeric/cast.h"

namespace pt2kit {
namespace {

Tensor scalar_of(double value) {
  std::string bytes;
  append(bytes, value);
  return Tensor::view(DType::float64, memory_bytes("a number in the graph", std::move(bytes)), Layout::row_major({1}));
}

}  // namespace

const QuantizedPart* QuantizedWeight::part(QuantizedPart::Role role) const {
  const auto found = std::ranges::find(parts, role, &QuantizedPart::role);
  return found == parts.end() ? nullptr : &*found;
}

Codes QuantizedWeight::codes_from(const std::function<Tensor(const QuantizedPart&)>& read,
                                  const std::optional<GraphScale>& in_graph) const {
  Codes found{read(parts[0])};
  if (in_graph) return {found.codes, scalar_of(in_graph->scale), scalar_of(static_cast<double>(in_graph->zero_point))};
  if (const QuantizedPart* scales = part(QuantizedPart::Role::scales)) found.scales = read(*scales);
  if (const QuantizedPart* zeros = part(QuantizedPart::Role::zero_points)) found.zero_points = read(*zeros);
  if (const QuantizedPart* global = part(QuantizedPart::Role::global_scale)) found.global_scale = read(*global);
  return found;
}

bool QuantizedWeight::has_layout_of(const QuantizedWeight& other) const {
  const auto has_zero_points = [](const QuantizedWeight& weight) {
    return weight.graph_scale || weight.part(QuantizedPart::Role::zero_points) != nullptr;
  };
  return shape == other.shape && is_known() && other.is_known() && codec->has_layout_of(*other.codec) &&
         has_zero_points(*this) == has_zero_points(other);
}

std::vector<double> numbers_of(const Tensor& tensor, int64_t most) {
  std::vector<double> numbers(tensor.pieces.empty() ? 0 : static_cast<size_t>(std::min(tensor.count(), most)));
  CastTally ignored;
  if (!numbers.empty())
    read_as(tensor, {0, std::ssize(numbers)}, DType::float64, reinterpret_cast<std::byte*>(numbers.data()), ignored);
  return numbers;
}

}  // namespace pt2kit
