#pragma once

#include "lib/channel/snapshot_writer.h"
#include "lib/extract/folder_extraction.h"

namespace pt2kit {

/// The source that a channel begins with, read and checked.
class FirstVersion {
 public:
  FirstVersion(Operation& operation, const Path& source, const std::string& version, const PublishOptions& options);

  const std::vector<SnapshotFile>& files() const { return files_; }
  const MergedAdapters& adapters() const { return target_.weights().provenance.adapters; }
  /// Refuses the values that the rules forbid. Call it once the files are written.
  void conclude(ChangeReport& report);

 private:
  void check_values();
  void add_converted(const Path& source);
  void add_other_files(const Checkpoint& checkpoint);
  void check_includes();

  Operation& operation_;
  const PublishOptions& options_;
  OpenTarget target_;
  std::vector<ExtractedModel> models_;
  std::vector<SnapshotFile> files_;
  std::vector<std::string> left_out_;
  ChangeReport report_;
};

}  // namespace pt2kit
