#pragma once

#include "formats/journal/file_swap.h"
#include "lib/sink/part_writer.h"
#include "lib/sink/sink.h"

namespace pt2kit {

/// Stages the next version of a replica that is a checkpoint, as new files. The caller commits the swap.
class SwapSink final : public Sink {
 public:
  /// `source` is the plan's source. If that is the `replica` itself, only the shards that change are written.
  SwapSink(const Checkpoint& replica, const Checkpoint& source, const LogEntry& version, FileSwap& swap)
      : replica_(replica), source_(source), version_(version), swap_(swap) {}

  void run(Operation& operation, Plan& plan) override;

 private:
  bool is_whole() const { return &source_ != &replica_; }
  std::vector<size_t> shards_to_write(Plan& plan) const;
  void rename_shards(Operation& operation, const std::vector<size_t>& shards);
  std::string name_of(const std::string& file) const;
  OutputFile& create(Operation& operation, const std::string& name, const std::string& replaced);
  void check_old_shard(size_t shard, const Job& job) const;

  const Checkpoint& replica_;
  const Checkpoint& source_;
  const LogEntry& version_;
  FileSwap& swap_;
  std::map<std::string, std::string> new_names_;
  size_t open_files_ = 0;
};

}  // namespace pt2kit
