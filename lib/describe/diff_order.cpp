#include "lib/describe/diff_order.h"

#include <algorithm>
#include <cmath>

#include "formats/support/fail.h"

namespace pt2kit {
namespace {

template <typename Figure>
DifferenceOrder largest_first(Figure TensorDifference::* figure) {
  const auto rank = [figure](const TensorDifference& tensor) {
    const auto value = static_cast<double>(tensor.*figure);
    return std::tuple(tensor.elements == 0, std::isnan(value), std::isnan(value) ? 0 : value);
  };
  return [rank](const TensorDifference& a, const TensorDifference& b) { return rank(a) > rank(b); };
}

}  // namespace

DifferenceOrder difference_order(std::string key) {
  std::ranges::replace(key, '-', '_');
  if (key == "change" || key == "relative_error") return largest_first(&TensorDifference::relative_error);
  if (key == "max_error") return largest_first(&TensorDifference::max_error);
  if (key == "changed_elements") return largest_first(&TensorDifference::changed_elements);
  if (key != "name")
    fail_usage("--sort takes change, max_error, changed_elements or name, and not '{}'", printable(key));
  return [](const TensorDifference& a, const TensorDifference& b) { return a.name < b.name; };
}

}  // namespace pt2kit
