// How Python reads and steers the double, in the build of the library that runs on it.

#include "lib/bindings/handles.h"
#include "tests/cuda_double/machine.h"

using namespace pt2kit::test;

/// A count of `DeviceCounts` over all GPUs, or "lazy_loads" or "contexts".
extern "C" PT2KIT_API uint64_t pt2kit_double_count(const char* name) {
  const CudaMachine& machine = cuda_machine();
  std::map<std::string_view, uint64_t> totals = {{"lazy_loads", machine.lazy_loads}, {"contexts", machine.contexts}};
  for (const auto& gpu : machine.gpus) {
    totals["uploaded"] += gpu->counts.uploaded;
    totals["downloaded"] += gpu->counts.downloaded;
    totals["spilled"] += gpu->counts.spilled;
    totals["urgent_launches"] += gpu->counts.urgent_launches;
    totals["stalls"] += gpu->counts.stalls;
    totals["streams"] += gpu->counts.streams;
    totals["copies"] += gpu->counts.copies;
    totals["launches"] += gpu->counts.launches;
    totals["waits"] += gpu->counts.waits;
    totals["allocations"] += gpu->counts.allocations;
    totals["frees"] += gpu->counts.frees;
  }
  return totals.at(name);
}

extern "C" PT2KIT_API void pt2kit_double_fail_next(const char* function) {
  CudaMachine& machine = cuda_machine();
  const std::lock_guard lock(machine.mutex);
  machine.failing_function = function;
  machine.calls_until_failure = 0;
}

extern "C" PT2KIT_API void pt2kit_double_refuse_allocations(bool refuses) {
  for (const auto& gpu : cuda_machine().gpus) gpu->refuses_allocations = refuses;
}

/// The C interface has no statistics. This writes the mean of each tensor, of which none may be empty.
extern "C" PT2KIT_API void pt2kit_double_means(const pt2kit_model* model, double* means) {
  for (const auto& stats : model->resident.stats()) *means++ = stats.value_or(pt2kit::TensorStats()).mean;
}
