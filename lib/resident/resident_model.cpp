#include "pt2kit/resident_model.h"

#include "lib/resident/followed_weights.h"

namespace pt2kit {
namespace {

Lease lease_of(const std::shared_ptr<ResidentState>& state, TurnGate::Era era) {
  Lease lease(&state->gate, [state, era](void* /*gate*/) { state->gate.unlock_shared(era); });
  // The check comes after the wait, since the lease may have waited behind the commit that failed.
  state->check_usable();
  return lease;
}

}  // namespace

PreparedDelta::PreparedDelta(std::unique_ptr<StagedDelta> staged) : staged_(std::move(staged)) {}
PreparedDelta::PreparedDelta(PreparedDelta&& other) noexcept = default;
PreparedDelta& PreparedDelta::operator=(PreparedDelta&& other) noexcept = default;
PreparedDelta::~PreparedDelta() = default;

const ChangeReport& PreparedDelta::report() const { return staged_->report; }

std::optional<std::string> PreparedDelta::version() const { return staged_->provenance.version; }

bool PreparedDelta::is_idle() const { return staged_->is_idle; }
uint64_t PreparedDelta::entry() const { return staged_->entry; }

ResidentModel::ResidentModel(const Path& archive, const LoadOptions& options, const Execution& execution)
    : state_(with_error_kinds([&] { return std::make_shared<ResidentState>(archive, options, execution); })) {}

ResidentModel::ResidentModel(std::shared_ptr<ResidentState> state) : state_(std::move(state)) {}

ResidentModel ResidentModel::attach(const Path& source, const std::vector<Slice>& slices, const LoadOptions& options,
                                    const Execution& execution) {
  return with_error_kinds(
      [&] { return ResidentModel(std::make_shared<ResidentState>(source, slices, options, execution)); });
}

const std::vector<ResidentTensor>& ResidentModel::tensors() const {
  state_->check_usable();
  return state_->weights.tensors;
}

const std::vector<ResidentTensor>& ResidentModel::converted_tensors() const {
  state_->check_usable();
  return state_->weights.converted;
}

const ResidentTensor& ResidentModel::tensor(const std::string& name) const {
  const auto found = state_->weights.tensor_index.find(name);
  if (found == state_->weights.tensor_index.end())
    fail_not_found("{} has no loaded tensor named {}", state_->weights.target.name, printable(name));
  return tensors()[found->second];
}

const ChangeReport& ResidentModel::load_report() const { return state_->weights.report; }
std::map<std::string, uint64_t> ResidentModel::bytes_by_device() const { return state_->weights.bytes_by_device; }
std::optional<std::string> ResidentModel::version() const { return state_->provenance().version; }

bool ResidentModel::modified() const { return state_->provenance().is_modified; }

Lease ResidentModel::lease() const {
  return with_error_kinds([&] { return lease_of(state_, state_->gate.lock_shared()); });
}

Lease ResidentModel::try_lease() const {
  const auto era = state_->gate.try_lock_shared();
  return era ? with_error_kinds([&] { return lease_of(state_, *era); }) : nullptr;
}

Lease ResidentModel::cover(Lease lease, void* stream, int gpu) const {
  if (lease.get() != &state_->gate) fail_usage("the lease is not one of this model's");
  struct Covered {
    Lease lease;
    // The watch is declared last, so that its event is recorded before a commit can begin.
    std::shared_ptr<void> watch;
  };
  return {std::make_shared<Covered>(Covered{std::move(lease), state_->watch(stream, gpu)}), &state_->gate};
}

PreparedDelta ResidentModel::prepare(const DeltaPaths& deltas, const DeltaOptions& options) const {
  return with_error_kinds([&] { return PreparedDelta(state_->prepare(deltas, options)); });
}

void ResidentModel::commit(PreparedDelta& delta) {
  if (!delta.staged_) fail_usage("the prepared delta was moved from");
  with_error_kinds([&] { state_->commit(*delta.staged_); });
  delta.staged_->drop_writes();
}

PreparedDelta ResidentModel::prepare_pull(const Path& channel, const std::string& at,
                                          const DeltaOptions& options) const {
  return with_error_kinds([&] { return PreparedDelta(state_->prepare_pull(channel, at, options)); });
}

std::optional<ChangeReport> ResidentModel::pull(const Path& channel, const std::string& at,
                                                const DeltaOptions& options) {
  for (;;) {
    PreparedDelta delta = prepare_pull(channel, at, options);
    if (delta.staged_->is_idle) return std::nullopt;
    try {
      commit(delta);
      return std::move(delta.staged_->report);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::conflict) throw;  // A conflict means that another thread committed first.
    }
  }
}

void ResidentModel::follow(const Path& channel, const FollowOptions& options, const DeltaOptions& rules,
                           const Execution& execution) {
  try {
    const std::shared_ptr<ResidentState> state = state_;
    FollowedWeights followed(*state, rules);
    FollowLoop(channel, followed, options, true, execution).follow();
  } catch (const std::bad_alloc&) {
    throw current_error();
  }
}

void ResidentModel::release_staging() { state_->release_staging(); }

std::vector<std::optional<TensorStats>> ResidentModel::stats() const {
  return with_error_kinds([&] { return state_->stats(); });
}

VerifyReport ResidentModel::verify() {
  return with_error_kinds([&] { return state_->verify(); });
}

}  // namespace pt2kit
