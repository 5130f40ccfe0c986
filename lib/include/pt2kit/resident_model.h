#pragma once

#include <map>
#include <memory>

#include "pt2kit/apply_delta.h"
#include "pt2kit/inspect.h"
#include "pt2kit/materialize.h"
#include "pt2kit/pull.h"
#include "pt2kit/shard.h"
#include "pt2kit/verify.h"

namespace pt2kit {

struct LoadOptions : MaterializeOptions {
  Shard shard;
  /// Checks the CRCs of what is read, and a checksum of what arrives on a GPU.
  bool verify = true;
};

/// The caller's own memory for a weight, or for a box of a weight. The memory must outlive the model that it is
/// attached to.
struct Slice {
  std::string name;   // As the source has it. Several slices may have the same name.
  std::string dtype;  // The dtype as PyTorch names it. It must be the weight's own dtype.
  std::vector<int64_t> shape;
  void* data = nullptr;  // The first element.
  /// Where the box begins in the weight, along each dimension. Empty if the slice is the whole weight.
  std::vector<int64_t> origin = {};
  /// The strides count elements, and must not be negative. Empty strides mean row-major.
  std::vector<int64_t> strides = {};
  std::string device = "cpu";  // Or "cuda:N". All work that uses the memory must have finished.
};

/// A weight in memory. Its address never changes, and tied weights and views share their memory.
struct ResidentTensor {
  std::string name;  // The name is "MODEL:NAME" if several loaded models hold it.
  std::string dtype;
  std::string device;
  std::vector<int64_t> shape;    // A slice or a sharded table has the shape of the part that is held.
  std::vector<int64_t> strides;  // The strides count elements.
  /// The first element. A copy of this pointer keeps the memory alive after the model is gone, unless the memory is the
  /// caller's.
  std::shared_ptr<void> data;
  bool sharded = false;
  int64_t first_row = 0;
  int64_t total_rows = 0;
  /// Where the tensor begins in the weight. The origin is empty if the tensor is the whole weight.
  std::vector<int64_t> origin = {};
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
  /// The version that the weights have once the delta is committed.
  std::optional<std::string> version() const;
  /// The number of the channel's entry that the weights then hold, or 0. Unlike a name, it is never used twice.
  uint64_t entry() const;
  /// Whether this is a pull that found nothing new.
  bool is_idle() const;

 private:
  friend class ResidentModel;
  [[gnu::visibility("hidden")]] explicit PreparedDelta(std::unique_ptr<StagedDelta> staged);
  std::unique_ptr<StagedDelta> staged_;
};

/// While any copy of a lease lives, no commit runs. GPU work that reads the weights must be on a stream that the lease
/// covers, or must have finished when the lease is released. The holder must not take a second lease, prepare, commit
/// or ask for statistics: a waiting commit would then wait for ever.
using Lease = std::shared_ptr<void>;

/// An archive's weights, loaded once and updated while they serve. Every method may be called from any thread, and
/// copies refer to the same weights.
class PT2KIT_API ResidentModel {
 public:
  /// Loads the weights, after checking that they fit. The model keeps no file open, and keeps only the number of
  /// threads from `execution`. A bare "cuda" is the calling thread's current device.
  explicit ResidentModel(const std::filesystem::path& archive, const LoadOptions& options = {},
                         const Execution& execution = {});

  /// Fills the caller's own memory from a source, and keeps it current from then on. A weight that no slice names is
  /// neither read nor held. Slices that share memory, reach outside their weight or have another dtype are refused
  /// before anything is written.
  static ResidentModel attach(const std::filesystem::path& source, const std::vector<Slice>& slices,
                              const LoadOptions& options = {}, const Execution& execution = {});

  /// An attached model has one tensor for each slice, and `tensor` gives the first slice of a name.
  const std::vector<ResidentTensor>& tensors() const;
  const ResidentTensor& tensor(const std::string& name) const;
  /// Views of a folder's main weights under the names that transformers gives them as it loads, where those differ. A
  /// tensor of fused experts is one view of the experts' own tensors.
  const std::vector<ResidentTensor>& converted_tensors() const;
  const ChangeReport& load_report() const;
  std::map<std::string, uint64_t> bytes_by_device() const;
  std::optional<std::string> version() const;
  /// Whether the weights have changed in a way that the version does not name.
  bool modified() const;

  /// Leases and commits are served in the order that they ask, so neither starves.
  Lease lease() const;
  /// Takes a lease, or returns null if that would mean waiting for a commit.
  Lease try_lease() const;
  /// Returns a lease that holds `lease`, and covers a `cudaStream_t` too: the next commit waits for all the work that
  /// the stream holds when the lease is released. Releasing the lease does not wait. `gpu` is the stream's device, or
  /// -1 if the model is on just one GPU.
  [[nodiscard]] Lease cover(Lease lease, void* stream, int gpu = -1) const;

  /// Reads, casts and checks the deltas. This is the slow part of an update. It may fail, and changes nothing.
  PreparedDelta prepare(const DeltaPaths& deltas, const DeltaOptions& options = {}) const;
  /// Makes a prepared delta live. This is the pause that readers see. A delta that was prepared before the last commit,
  /// or is committed already, is refused. If a GPU fails halfway the error says so, and from then on the model refuses
  /// leases, tensors and updates.
  void commit(PreparedDelta& delta);
  /// Prepares the way to a channel's newest version, or to `at`, as one delta however far that is. Weights that did not
  /// come from the channel are replaced whole.
  PreparedDelta prepare_pull(const std::filesystem::path& channel, const std::string& at = {},
                             const DeltaOptions& options = {}) const;
  /// Prepares a pull and commits it. Returns nothing if the weights were that version already.
  std::optional<ChangeReport> pull(const std::filesystem::path& channel, const std::string& at = {},
                                   const DeltaOptions& options = {});
  /// Pulls as `pt2kit::follow` does, on the calling thread, until it is cancelled. A version that is refused is an
  /// outage, which a later version may end.
  [[noreturn]] void follow(const std::filesystem::path& channel, const FollowOptions& options = {},
                           const DeltaOptions& rules = {}, const Execution& execution = {});

  /// Frees the memory that is kept for the next delta, apart from what prepared deltas now hold.
  void release_staging();

  /// The statistics of each of `tensors()`, computed where the tensor lies. An empty tensor has none.
  std::vector<std::optional<TensorStats>> stats() const;

  /// Reads the live values, and reports a fault for each weight that another program has changed. After a fault the
  /// weights count as modified, and the next pull replaces them whole.
  VerifyReport verify();

 private:
  [[gnu::visibility("hidden")]] explicit ResidentModel(std::shared_ptr<ResidentState> state);

  std::shared_ptr<ResidentState> state_;
};

}  // namespace pt2kit
