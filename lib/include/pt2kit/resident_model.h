#pragma once

#include <map>
#include <memory>

#include "pt2kit/apply_delta.h"
#include "pt2kit/inspect.h"
#include "pt2kit/materialize.h"
#include "pt2kit/shard.h"
#include "pt2kit/verify.h"

namespace pt2kit {

struct LoadOptions : MaterializeOptions {
  Shard shard;
  /// Checks the CRCs of what is read, and a checksum of what arrives on a GPU.
  bool verify = true;
};

/// The caller's own memory for a weight, or for a box of one. The memory must outlive the model that it is attached to.
struct Slice {
  std::string name;   // As the source has it. Several slices may have the same name.
  std::string dtype;  // As PyTorch names it. It must be the weight's own.
  std::vector<int64_t> shape;
  void* data = nullptr;  // The first element.
  /// Where the box begins in the weight, along each dimension. Empty if the slice is the whole weight.
  std::vector<int64_t> origin = {};
  std::vector<int64_t> strides = {};  // In elements, and not negative. Empty means row-major.
  std::string device = "cpu";         // Or "cuda:N". All work that uses the memory must have finished.
};

/// A weight in memory. Its address never changes, and ties and views share theirs.
struct ResidentTensor {
  std::string name;  // "MODEL:NAME" if several loaded models hold it.
  std::string dtype;
  std::string device;
  std::vector<int64_t> shape;    // A slice or a sharded table has the shape of the part that is held.
  std::vector<int64_t> strides;  // In elements.
  /// The first element. A copy of this keeps the memory alive after the model is gone, unless it is the caller's.
  std::shared_ptr<void> data;
  bool sharded = false;
  int64_t first_row = 0;
  int64_t total_rows = 0;
  std::vector<int64_t> origin = {};  // Where that part begins in the weight. Empty if the weight is whole.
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

  /// Fills the caller's own memory from a source, and keeps it current from then on. A weight that no slice names is
  /// neither read nor held. Slices that overlap, reach outside their weight or have another dtype are refused before
  /// anything is written.
  static ResidentModel attach(const std::filesystem::path& source, const std::vector<Slice>& slices,
                              const LoadOptions& options = {}, const Execution& execution = {});

  /// An attached model has one tensor for each slice, and `tensor` gives the first of a name.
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

  /// Reads the live values, and reports a fault for each weight that another program has changed. After a fault the
  /// weights count as modified, and the next pull replaces them whole.
  VerifyReport verify();

 private:
  [[gnu::visibility("hidden")]] explicit ResidentModel(std::shared_ptr<ResidentState> state);

  std::shared_ptr<ResidentState> state_;
};

}  // namespace pt2kit
