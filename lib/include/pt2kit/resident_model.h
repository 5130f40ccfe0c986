#pragma once

#include <map>
#include <memory>

#include "pt2kit/apply_delta.h"
#include "pt2kit/inspect.h"
#include "pt2kit/materialize.h"
#include "pt2kit/shard.h"

namespace pt2kit {

struct LoadOptions : MaterializeOptions {
  Shard shard;
  /// Checks the CRCs of what is read, and a checksum of what arrives on a GPU.
  bool verify = true;
};

/// A weight in memory. Its address never changes, and ties and views share theirs.
struct ResidentTensor {
  std::string name;  // "MODEL:NAME" if several loaded models hold it.
  std::string dtype;
  std::string device;
  std::vector<int64_t> shape;    // Of a sharded table, this rank's part.
  std::vector<int64_t> strides;  // In elements.
  /// The first element. A copy of this keeps the memory alive after the model is gone.
  std::shared_ptr<void> data;
  bool sharded = false;
  int64_t first_row = 0;
  int64_t total_rows = 0;
};

class ResidentState;
struct StagedDelta;

/// A delta that has been read, cast and checked, and waits beside the live weights.
class PT2KIT_API PreparedDelta {
 public:
  PreparedDelta(PreparedDelta&& other) noexcept;
  PreparedDelta& operator=(PreparedDelta&& other) noexcept;
  ~PreparedDelta();

  const ChangeReport& report() const;
  /// The version that the weights have once it is committed.
  std::optional<std::string> version() const;

 private:
  friend class ResidentModel;
  [[gnu::visibility("hidden")]] explicit PreparedDelta(std::unique_ptr<StagedDelta> staged);
  std::unique_ptr<StagedDelta> staged_;
};

/// While any copy of a lease lives, no commit runs. GPU work that reads the weights must be on a stream that it covers,
/// or have finished when it is let go. Its holder must not take a second one, prepare, commit or ask for statistics: a
/// waiting commit would then wait for ever.
using Lease = std::shared_ptr<void>;

/// An archive's weights, loaded once and updated while they serve. Every method may be called from any thread, and
/// copies refer to the same weights.
class PT2KIT_API ResidentModel {
 public:
  /// Checks first that the weights fit. It keeps no file open, and of `execution` only the number of threads. A bare
  /// "cuda" is the calling thread's current device.
  explicit ResidentModel(const std::filesystem::path& archive, const LoadOptions& options = {},
                         const Execution& execution = {});

  const std::vector<ResidentTensor>& tensors() const;
  const ResidentTensor& tensor(const std::string& name) const;
  const ChangeReport& load_report() const;
  std::map<std::string, uint64_t> bytes_by_device() const;
  std::optional<std::string> version() const;
  /// Whether the weights have changed in a way that the version does not name.
  bool modified() const;

  /// Leases and commits are served in the order that they ask, so neither starves.
  Lease lease() const;
  /// Null if it would have to wait for a commit.
  Lease try_lease() const;
  /// A lease that holds `lease`, and covers a `cudaStream_t` too: the next commit waits for all that the stream holds
  /// when it is let go. Letting it go does not wait. `gpu` is the stream's device, or -1 if the model is on just one.
  [[nodiscard]] Lease cover(Lease lease, void* stream, int gpu = -1) const;

  /// The slow step, which may fail and changes nothing.
  PreparedDelta prepare(const DeltaPaths& deltas, const DeltaOptions& options = {}) const;
  /// The pause that readers see. It refuses a delta that was prepared before the last commit, or is committed already.
  /// If a GPU fails halfway the error says so, and from then on the model refuses leases, tensors and updates.
  void commit(PreparedDelta& delta);
  /// Prepares the way to a channel's newest version, or to `at`, as one delta however far that is. Weights that did not
  /// come from the channel are replaced whole.
  PreparedDelta prepare_pull(const std::filesystem::path& channel, const std::string& at = {},
                             const DeltaOptions& options = {}) const;
  /// Prepares that and commits it. Nothing if the weights were that version already.
  std::optional<ChangeReport> pull(const std::filesystem::path& channel, const std::string& at = {},
                                   const DeltaOptions& options = {});

  /// Frees the memory that GPUs keep for the next delta, apart from what prepared deltas now hold.
  void release_staging();

  /// Statistics of each of `tensors()`, computed where it lies. Nothing for an empty one.
  std::vector<std::optional<TensorStats>> stats() const;

 private:
  std::shared_ptr<ResidentState> state_;
};

}  // namespace pt2kit
