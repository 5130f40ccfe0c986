#include "formats/tensor/input_port.h"

#include <algorithm>
#include <map>

#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

using KnownSizes = std::map<std::string, int64_t, std::less<>>;

std::optional<int64_t> product_of(std::string_view text, const KnownSizes& known) {
  int64_t product = 1;
  for (std::string_view factor : split(text, '*')) {
    factor = trimmed(factor);
    if (factor.starts_with('(') && factor.ends_with(')')) factor = factor.substr(1, factor.size() - 2);
    const auto symbol = known.find(factor);
    const auto value = symbol != known.end() ? symbol->second : parse_integer(factor);
    if (!value || __builtin_mul_overflow(product, *value, &product)) return std::nullopt;
  }
  return product;
}

/// Evaluates a sum of products of numbers and known symbols. Returns nothing for any other expression.
std::optional<int64_t> evaluate(std::string text, const KnownSizes& known) {
  if (const auto whole = known.find(text); whole != known.end()) return whole->second;
  for (size_t at = 0; (at = text.find(" - ", at)) != std::string::npos;) text.replace(at, 3, "+-1*");
  int64_t sum = 0;
  for (const std::string_view term : split(text, '+')) {
    const auto product = product_of(term, known);
    if (!product || __builtin_add_overflow(sum, *product, &sum)) return std::nullopt;
  }
  return sum;
}

[[noreturn]] void refuse_misfit(const InputPort& port, const GivenInput& input, std::string_view reason = {}) {
  std::vector<std::string> sizes;
  for (const InputPort::Size& size : port.sizes) sizes.push_back(size.text.empty() ? "any" : size.text);
  refuse("input {}: expected {} [{}], found {} {}{}", printable(port.name), printable(port.dtype),
         printable(join(sizes, ", ")), name_of(input.dtype), shape_text(input.shape), reason);
}

/// Symbols take the first size that they are given.
void check_bounds(const InputPort& port, const GivenInput& input, KnownSizes& known) {
  if (name_of(input.dtype) != port.dtype || input.shape.size() != port.sizes.size()) refuse_misfit(port, input);
  for (size_t axis = 0; axis < input.shape.size(); ++axis) {
    const auto& [text, least, most] = port.sizes[axis];
    const int64_t found = input.shape[axis];
    if (found > most)
      refuse("input {}: the size {} is past the largest that it was exported for, {}", printable(port.name), found,
             most);
    // Export writes 2 as the least of every size, and lets 0 and 1 through all the same.
    if (found < least && least > 2)
      refuse("input {}: the size {} is below the smallest that it was exported for, {}", printable(port.name), found,
             least);
    const bool is_symbol = !text.empty() && std::isalpha(static_cast<unsigned char>(text[0])) != 0 &&
                           text.find_first_of(" *+-/(") == std::string::npos;
    if (is_symbol) known.emplace(text, found);
  }
}

void check_sizes(const InputPort& port, const GivenInput& input, KnownSizes& known) {
  for (size_t axis = 0; axis < input.shape.size(); ++axis) {
    const std::string& text = port.sizes[axis].text;
    const auto wanted = evaluate(text, known);
    if (!wanted && !text.empty()) known.emplace(text, input.shape[axis]);
    if (wanted.value_or(input.shape[axis]) == input.shape[axis]) continue;
    refuse_misfit(
        port, input,
        parse_integer(text) ? "" : fmt::format(", and other sizes make {} {}", printable(text), wanted.value_or(0)));
  }
}

Shape strides_for(const InputPort& port, const Shape& shape, const KnownSizes& known) {
  Layout layout = Layout::row_major(shape);
  if (port.strides.size() != shape.size() || layout.count() == 0) return layout.strides;
  bool are_all_known = true;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    const auto stride = evaluate(port.strides[axis], known);
    are_all_known &= stride.has_value();
    layout.strides[axis] = stride.value_or(layout.strides[axis]);
  }
  const bool is_possible = std::ranges::all_of(layout.strides, [](int64_t stride) { return stride > 0; }) &&
                           !layout.may_overlap_itself() && (are_all_known || layout.is_row_major());
  if (!is_possible)
    refuse(
        "input {}: it was compiled for the strides [{}], which these values cannot be given; compile it from a "
        "contiguous sample",
        printable(port.name), printable(join(port.strides, ", ")));
  return layout.strides;
}

}  // namespace

std::vector<Shape> fit_inputs(std::span<const InputPort> ports, std::span<const GivenInput> inputs) {
  KnownSizes known;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!ports[i].dtype.empty()) check_bounds(ports[i], inputs[i], known);
  }
  std::vector<Shape> strides;
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!ports[i].dtype.empty()) check_sizes(ports[i], inputs[i], known);
    strides.push_back(strides_for(ports[i], inputs[i].shape, known));
  }
  return strides;
}

}  // namespace pt2kit
