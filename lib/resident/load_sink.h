#pragma once

#include "lib/resident/load_scan.h"
#include "lib/sink/sink.h"

namespace pt2kit {

/// Writes every byte of the live storages and slices, and records what they should hold from then on.
class LoadSink final : public Sink {
 public:
  LoadSink(const Plan& plan, LiveWeights& live) : live_(live), scan_(plan, live) {}

  void run(Operation& operation, Plan& plan) override;
  void judge(Operation& operation, Plan& plan) override { scan_.judge(plan, operation.rules(), operation.job()); }

 private:
  struct SliceTask;

  void fill_storages(const Plan& plan, Job& job);
  void fill_slices(const Plan& plan, Job& job);
  void fill_chunk(SliceTask& task);
  /// Writes bytes that `produce` makes, and returns their memory checksum.
  uint64_t write(MemorySpace& space, std::byte* to, size_t size, const Stream::Producer& produce) const;

  LiveWeights& live_;
  LoadScan scan_;
};

}  // namespace pt2kit
