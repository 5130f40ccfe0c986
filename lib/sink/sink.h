#pragma once

#include "lib/open/open_target.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Where the bytes of a plan go: to a new file, into the target's own file, to memory, or nowhere.
class Sink {
 public:
  Sink() = default;
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  virtual ~Sink() = default;

  /// Runs every edit once. Nothing that it writes may be seen before the operation finishes, since the plan can still
  /// be refused for what the edits met.
  virtual void run(Operation& operation, Plan& plan) = 0;
  /// Refuses what the sink itself has found, once the inputs are known to be sound.
  virtual void judge(Operation& /*operation*/, Plan& /*plan*/) {}
};

std::unique_ptr<Sink> sink_for(const OpenTarget& target);

/// Runs a plan, judges it, and finishes the operation.
ChangeReport carry_out(Operation& operation, Plan& plan, Sink& sink);

/// Runs a plan's edits, and writes nothing.
void rehearse(const Plan& plan, Job& job);

}  // namespace pt2kit
