#include "pt2kit/diff.h"

#include <algorithm>
#include "lib/describe/diff_order.h"
#include "lib/describe/file_diff.h"
#include "lib/describe/graph_diff.h"
#include "lib/describe/tensor_diff.h"
#include "lib/match/parts_or_floats.h"
#include "lib/match/tensor_map.h"
#include "lib/page/pages.h"

namespace pt2kit {

DiffReport diff(const Path& old_path, const Path& new_path, const DiffOptions& options, const Execution& execution) {
  return operate(execution, OnDamage::warn, [&](Operation& operation) {
    if (!(options.atol.value_or(0) >= 0) || !(options.rtol.value_or(0) >= 0))
      fail_usage("--atol and --rtol must not be negative");
    const DifferenceOrder order = options.sort.empty() ? nullptr : difference_order(options.sort);
    // A comparison drops nothing, so it may pass over a module's extra state.
    ValueRules rules{.allow = options.allow};
    rules.allow.emplace_back(name_of(Check::extra_state));
    operation.follow(rules, options.names.exclude);
    Source before = open_weights(operation, locate(operation, old_path), options.model, options.names.key);
    Source after = open_weights(operation, locate(operation, new_path), options.model, options.names.key);
    dequantize_sides(before.set, after.set, options.names, operation.inputs());
    after.set = mapped(std::move(after.set), options.names.map, operation.inputs());
    DiffReport report;
    std::vector<std::string> excluded_files;
    report.files = file_differences(operation, before.set, after.set, options.names, excluded_files);
    ConvertedValues converted;
    const std::vector<TensorPair> pairs =
        pair_tensors(before.set, after.set, options.names, converted, report.warnings, excluded_files);
    report.graph = graph_differences(before, after, options.model, report.warnings);
    const OutputFile* page = options.html.empty() ? nullptr : &operation.create(options.html);
    compare_tensors(pairs, options, operation.job(), report);
    if (order) std::ranges::stable_sort(report.tensors, order);
    if (page != nullptr) page->write(0, as_bytes(diff_page(old_path, new_path, pairs, report, operation.job())));
    operation.finish(report.warnings);
    return report;
  });
}

}  // namespace pt2kit
