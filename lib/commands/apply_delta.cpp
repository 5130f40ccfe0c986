#include <algorithm>
#include <array>
#include "formats/support/fail.h"
#include "lib/commands/report_json.h"
#include "lib/commands/requests.h"

namespace pt2kit {

void ApplyDeltaRequest::declare(OptionSet& set) {
  set.text("TARGET", "", archive, "An archive, or a safetensors file or folder", OptionSet::Times::required);
  set.list("DELTA", "", deltas, "Checkpoints, deltas or LoRA folders, applied in order",
           OptionSet::Times::at_least_once);
  set.text("-o,--output", "OUT", output, "Write a new archive, file or folder");
  set.flag("--in-place", in_place, "Change the target itself, under a journal");
  set.flag("--dry-run", dry_run, "Check everything, and write nothing");
  set.delta(options);
}

void ApplyDeltaRequest::run(const Execution& execution) {
  if (std::ranges::count(std::array{!output.empty(), in_place, dry_run}, true) != 1)
    fail_usage("give one of -o OUT, --in-place and --dry-run");
  report = dry_run    ? check_delta(archive, deltas, options, execution)
           : in_place ? apply_delta_in_place(archive, deltas, options, execution)
                      : apply_delta(archive, deltas, output, options, execution);
}

Json ApplyDeltaRequest::json() const { return json_changes(report, in_place ? archive : output); }

}  // namespace pt2kit
