#pragma once

#include "lib/channel/next_version.h"
#include "lib/channel/snapshot_writer.h"
#include "lib/extract/folder_extraction.h"

namespace pt2kit {

/// What a channel had before a source that is stored afresh. It is empty for the first version.
struct EarlierVersion {
  std::optional<LogEntry> entry = {};
  /// The files that can still be read, apart from those of the main weights.
  std::map<std::string, Bytes> files = {};
  std::string next_name = "1";  // What the next version is called if it is given no name.
};

/// The dtype that most of a model's values have, or "" if it has no floats.
std::string main_dtype_of(const Target& target);

/// Whether a publisher is given a dtype that the last version does not have.
bool asks_for_other_dtype(const PublishOptions& options, const std::optional<LogEntry>& last);

/// A source that is stored as it is, with no delta: the first version, or one that has other shapes or names.
class FreshVersion {
 public:
  /// Reads and checks the source, and fills in what `entry` says of it. The entry has its number, and perhaps a name.
  FreshVersion(Operation& operation, const Publication& publication, PublishOptions options,
               const EarlierVersion& earlier, LogEntry& entry);

  const std::vector<SnapshotFile>& files() const { return files_; }
  /// The tensors of a source that lies in memory, under the names that they are stored with.
  const Extraction& main_tensors() const { return models_.at(0).extraction; }
  /// The dtype that floats are cast to, or "".
  const std::string& cast() const { return options_.dtype; }
  /// Whether the source or `--files` brought a config.
  bool has_own_config() const { return has_own_config_; }
  /// Refuses the values that the rules forbid. Call it once the files are written.
  void conclude(ChangeReport& report);

 private:
  void check_options(const Checkpoint* checkpoint) const;
  void name_entry(LogEntry& entry, const std::string& default_name) const;
  void check_values();
  void add_converted();
  std::map<std::string, Bytes> own_files(const Checkpoint& checkpoint);
  void add_other_files(const Checkpoint& checkpoint, const EarlierVersion& earlier);
  void add_earlier_files(const EarlierVersion& earlier, std::map<std::string, Bytes>& files);
  void check_config_fits(const Bytes& config) const;
  void check_includes();

  Operation& operation_;
  const Publication& publication_;
  PublishOptions options_;
  OpenTarget target_;
  Plan unchanged_;
  std::vector<ExtractedModel> models_;
  std::vector<SnapshotFile> files_;
  std::vector<std::string> left_out_;
  bool has_own_config_ = false;
  ChangeReport report_;
};

}  // namespace pt2kit
