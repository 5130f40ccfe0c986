#pragma once

#include "lib/channel/next_version.h"
#include "lib/channel/parts/known_layout.h"
#include "lib/channel/parts/rank_part.h"
#include "lib/channel/parts/share_copy.h"
#include "lib/open/open_target.h"

namespace pt2kit {

/// What a rank remembers from one part to the next.
struct RankMemory {
  std::unique_ptr<KnownLayout> layout;
  /// The rank's slices as its last part left them, and the trace of that part. Both are set, or neither.
  std::optional<ShareCopy> copy;
  std::shared_ptr<const PartTrace> last_part;
  /// Each global scale as the last part left it, by its name. The layout has only those that it first read.
  std::map<std::string, float> global_scales;
};

/// One attempt to read a rank's slices and prepare its part.
class PartMaker {
 public:
  /// All arguments must outlive the attempt.
  PartMaker(Operation& operation, const Path& location, const Publication& publication, const PublishOptions& options,
            RankMemory& memory);

  /// Makes a part that follows the newest version. `channel` is null if there is none yet.
  std::shared_ptr<RankPart> after_newest(const std::shared_ptr<Channel>& channel);
  /// Makes a part that follows the last part, or returns null if that takes something from the store.
  std::shared_ptr<RankPart> after_last_part();

 private:
  bool may_store_whole() const { return version_.snapshot || version_.adds_snapshot; }
  void follow(const std::shared_ptr<Channel>& channel, const LogEntry& base);
  std::unique_ptr<Plan> plan_in_layout();
  /// Returns false if the ranks must first exchange their peaks, which the part then has.
  bool settle_global_scales(const Plan& plan);
  void compare(Plan& plan, const std::vector<Share>& shares, ShareCopy copy, bool has_base);
  void store_afresh(const std::optional<LogEntry>& last);
  void keep(ShareCopy copy, bool is_snapshot);

  Operation& operation_;
  const Publication& publication_;
  const NewVersion& version_;
  const PublishOptions& options_;
  RankMemory& memory_;
  std::shared_ptr<RankPart> part_ = std::make_shared<RankPart>();
};

}  // namespace pt2kit
