#pragma once

#include <array>
#include <string_view>
#include <utility>
#include "formats/pt2/graph/rewrite.h"

namespace pt2kit {

/// Pairs of an operator and a replacement that gives the same values and asks less of its input.
inline constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kPortableOperators{
    {{"aten.view.default", "aten.reshape.default"},
     {"aten.view_as.default", "aten.reshape_as.default"},
     {"aten.detach_.default", "aten.detach.default"}}};

/// Replaces the operators that only worked on the type of device that the graph was traced on. Call it once every
/// value has been moved.
void repair_for_devices(const Program& program, GraphRewrite& rewrite);

}  // namespace pt2kit
