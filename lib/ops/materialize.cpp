#include "pt2kit/materialize.h"

#include "lib/fill/fill.h"
#include "lib/fill/move.h"
#include "lib/plan/graph_scales.h"
#include "lib/sink/sink.h"

namespace pt2kit {

ChangeReport materialize(const Path& archive, const Path& output, const MaterializeOptions& options,
                         const Execution& execution) {
  return operate(execution, OnDamage::fail, [&](Operation& operation) {
    operation.follow(options, options.names.exclude);
    const OpenTarget target = open_archive_target(operation, locate(operation, archive), Destination::file(output));
    Plan plan(target.archive(), target.archive().select_models(options.model));
    check_move_options(plan, options);
    plan.may_change_graph = true;
    plan_fill(operation, plan, options);
    plan_graph_scales(target.archive(), plan);
    plan_move(operation, plan, target.archive(), options);
    operation.inherit_permissions();
    return carry_out(operation, plan, *sink_for(target));
  });
}

}  // namespace pt2kit
