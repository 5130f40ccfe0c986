#include "pt2kit/apply_delta.h"

#include "lib/checks/other_copies.h"
#include "lib/delta/delta_plan.h"
#include "lib/delta/file_plan.h"
#include "lib/plan/graph_scales.h"
#include "lib/sink/checkpoint_copy.h"
#include "lib/sink/sink.h"
#include "lib/sink/undo_output.h"

namespace pt2kit {
namespace {

ChangeReport apply_to(const Destination& destination, const Path& archive, const DeltaPaths& deltas,
                      const DeltaOptions& options, const Execution& execution) {
  return operate(execution, OnDamage::fail, [&](Operation& operation) {
    if (destination.kind == Destination::Kind::no_file && !options.save_undo.empty())
      fail_usage("a dry run writes nothing, so it cannot go with --save-undo");
    operation.follow(options, options.names.exclude);
    const OpenTarget target = open_target(operation, locate(operation, archive), destination, options.names.key);
    operation.inherit_permissions();
    const auto* checkpoint = std::get_if<Checkpoint>(&target.content);
    Plan plan(target.weights(), target.weights().select_models(options.model));
    plan.may_change_graph = options.save_undo.empty();
    if (checkpoint != nullptr && checkpoint->is_folder)
      plan.list_folder = [&] { return target_folder_at(operation, *checkpoint); };
    plan_deltas(operation, plan, deltas, options);
    if (checkpoint != nullptr) plan_other_copies(operation, *checkpoint, target.destination, plan);
    if (plan.takes_whole_model) operation.inherit_permissions();
    if (!plan.graph_scales.empty()) plan_graph_scales(target.archive(), plan);
    if (!options.save_undo.empty()) {
      if (checkpoint != nullptr) make_room_for_undo(operation, *checkpoint, target.destination.path, options.save_undo);
      write_undo(operation, plan, target.weights().provenance, options.save_undo);
    }
    return carry_out(operation, plan, *sink_for(target));
  });
}

}  // namespace

ChangeReport apply_delta(const Path& archive, const DeltaPaths& deltas, const Path& output, const DeltaOptions& options,
                         const Execution& execution) {
  return with_error_kinds([&] { return apply_to(Destination::file(output), archive, deltas, options, execution); });
}

ChangeReport apply_delta_in_place(const Path& archive, const DeltaPaths& deltas, const DeltaOptions& options,
                                  const Execution& execution) {
  return apply_to(Destination::in_place(), archive, deltas, options, execution);
}

ChangeReport check_delta(const Path& archive, const DeltaPaths& deltas, const DeltaOptions& options,
                         const Execution& execution) {
  return apply_to({}, archive, deltas, options, execution);
}

}  // namespace pt2kit
