#include "cli/change_report.h"

#include <algorithm>
#include <map>

#include <cmath>
#include "cli/output.h"

namespace pt2 {
namespace {

constexpr size_t kMostNames = 6;

struct ChangeGroup {
  uint64_t tensors = 0;
  pt2kit::TensorChange total;  // The total is named after the tensor with the largest error.
};

std::vector<ChangeGroup> group_changes(const std::vector<pt2kit::TensorChange>& changes) {
  std::vector<ChangeGroup> groups;
  for (const pt2kit::TensorChange& change : changes) {
    const auto group = std::ranges::find_if(groups, [&](const ChangeGroup& other) {
      return other.total.form == change.form && other.total.from == change.from && other.total.to == change.to &&
             other.total.scheme == change.scheme && other.total.recipe == change.recipe;
    });
    if (group == groups.end()) {
      groups.push_back({1, change});
      continue;
    }
    pt2kit::TensorChange& total = group->total;
    ++group->tensors;
    total.elements += change.elements;
    total.flushed_to_zero += change.flushed_to_zero;
    total.saturated += change.saturated;
    total.erased += change.erased;
    total.relative_error = std::max(total.relative_error, change.relative_error);
    if (change.erased_share)
      total.erased_share = std::lerp(total.erased_share.value_or(*change.erased_share), *change.erased_share,
                                     static_cast<double>(change.elements) / static_cast<double>(total.elements));
    if (change.max_error > total.max_error)
      std::tie(total.max_error, total.name) = std::pair(change.max_error, change.name);
  }
  return groups;
}

std::string quantization_text(const pt2kit::TensorChange& total) {
  if (total.recipe.empty()) return fmt::format(", already {}", total.scheme);
  return fmt::format(
      " to {} by the recipe of {}, off by up to {:.2g}%, largest error {:.3g} ({}){}", total.scheme, total.recipe,
      total.relative_error * 100, total.max_error, total.name,
      total.erased_share ? fmt::format(", {:.3g}% of the changes erased by rounding", *total.erased_share * 100) : "");
}

}  // namespace

void print_changes(const pt2kit::ChangeReport& report, std::string_view verb) {
  for (const auto& [tensors, total] : group_changes(report.changes)) {
    const std::string form = total.form == "whole"    ? ""
                             : total.form == "lora"   ? " by LoRA"
                             : total.form == "packed" ? " by packed delta"
                                                      : " by " + total.form;
    std::string text =
        fmt::format("{}{}: {}, {}", counted(tensors, "tensor"), form, counted(total.elements, "value"), total.from);
    if (!total.scheme.empty()) {
      text += quantization_text(total);
    } else if (total.from != total.to) {
      text += fmt::format(" to {}, largest error {:.3g}{}, {} flushed to zero", total.to, total.max_error,
                          total.max_error > 0 ? " (" + total.name + ")" : "", count_text(total.flushed_to_zero));
    }
    if (total.saturated > 0) text += fmt::format(", {} saturated", count_text(total.saturated));
    if (total.form == "lora" && total.scheme.empty())
      text += fmt::format(", {} of the changes erased by rounding", percent_text(total.erased, total.elements));
    print_wrapped(fmt::format("{:<11}", verb), text);
  }
  const auto print_names = [](std::string_view lead, std::string_view where, const std::vector<std::string>& names) {
    if (!names.empty())
      print_wrapped(lead, fmt::format("{}{}: {}", counted(names.size(), "tensor"), where, listed(names, kMostNames)));
  };
  print_names("unchanged  ", "", report.unchanged);
  print_names("unused     ", " in the sources", report.unused);
  for (const std::string& note : report.notes) print_wrapped("note       ", note);
}

void print_report(const pt2kit::ChangeReport& report, std::string_view verb, const std::filesystem::path& output,
                  const std::string& wrote) {
  print_changes(report, verb);
  print_wrapped("wrote      ",
                wrote.empty() ? fmt::format("{} ({})", output.string(), bytes_text(report.bytes_written)) : wrote);
}

}  // namespace pt2
