#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace pt2kit {

/// A number that belongs to a tensor or a module.
struct NamedFigure {
  std::string name;
  double value = 0;
};

/// Whether `a` is worse than `b`: larger, or a NaN.
bool is_worse(double a, double b);

/// Names that differ only in their layer's number form a family, such as "h.*.mlp.weight".
struct Families {
  std::vector<std::string> labels;
  // The next lists have an entry for each name.
  std::vector<size_t> family;
  std::vector<std::optional<int64_t>> layer;
};

/// Groups figures into families. If there would be more than `most`, the families with the least weight are merged into
/// the last. `weigh` adds a figure to a family's weight.
Families families_of(const std::vector<NamedFigure>& figures, size_t most, double (*weigh)(double, double));

/// A name cut in the middle to fit `most` columns.
std::string shortened(const std::string& name, size_t most);

}  // namespace pt2kit
