#include "lib/channel/parts/part_maker.h"

#include "lib/channel/fresh_version.h"
#include "lib/checks/judge.h"

namespace pt2kit {
namespace {

/// The channel's tensors that a plan neither changes nor misses.
std::vector<std::string> spared_tensors(const Plan& plan, const StoredTensors& tensors,
                                        const std::vector<WeightId>& lacking) {
  std::set<WeightId> needed;
  for (const Change& change : plan.changes) needed.insert(tensors.first_of(change.id));
  for (const WeightId id : lacking) needed.insert(tensors.first_of(id));
  std::vector<std::string> spared;
  for (const auto& [id, tied] : tensors.all()) {
    if (!needed.contains(id)) spared.push_back(plan.source().label_of(id));
  }
  return spared;
}

std::map<std::string, GlobalScale*> global_scales_of(const Plan& plan) {
  std::map<std::string, GlobalScale*> scales;
  for (const Change& change : plan.changes) {
    if (GlobalScale* const scale = change.quantization ? change.quantization->global_scale.get() : nullptr)
      scales.emplace(fmt::format("{} {}", change.id.model, scale->name()), scale);
  }
  return scales;
}

/// The checks of a plan compare no whole weights if the target is sliced, and a rank could not read them.
void mark_as_sliced(Target& target, bool is_sliced) {
  for (Storage& storage : target.storages) {
    const auto size = static_cast<int64_t>(storage.bytes->size());
    storage.slices = is_sliced ? std::optional(std::vector{Box(size, {0, size})}) : std::nullopt;
  }
}

}  // namespace

PartMaker::PartMaker(Operation& operation, const Path& location, const Publication& publication,
                     const PublishOptions& options, RankMemory& memory)
    : operation_(operation),
      publication_(publication),
      version_(publication.version),
      options_(options),
      memory_(memory) {
  if (!locate(operation, publication.source).loan) fail_usage("the source of a part must be tensors in memory");
  part_->location = location;
  part_->is_dry_run = version_.dry_run;
}

std::shared_ptr<RankPart> PartMaker::after_newest(const std::shared_ptr<Channel>& channel) {
  const std::optional<LogEntry> last = channel ? channel->log_end().last : std::nullopt;
  const bool changes_dtype = version_.snapshot && asks_for_other_dtype(options_, last);
  if (channel && channel->log_end().number > 0 && !changes_dtype && !version_.afresh) {
    try {
      follow(channel, channel->version({}));
      return part_;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged) throw;
      if (!may_store_whole()) fail_damaged("{}. Parts with a snapshot mend the channel", error.what());
      part_->report.warnings.emplace_back(error.what());
    }
  }
  store_afresh(last);
  return part_;
}

void PartMaker::follow(const std::shared_ptr<Channel>& channel, const LogEntry& base) {
  const std::optional<LogEntry> own = memory_.last_part ? memory_.last_part->find_entry(*channel) : std::nullopt;
  if (!own || own->hash != base.hash) memory_ = {};
  if (!memory_.layout || !memory_.layout->fits(*channel, base))
    memory_.layout = std::make_unique<KnownLayout>(operation_, channel, base);
  KnownLayout& layout = *memory_.layout;
  record_entry(*channel, base, layout.target().provenance);

  std::optional<OpenTarget> opened;
  const auto stored = [&]() -> const Target& {
    return (opened ? *opened : opened.emplace(open_model(operation_, locate(operation_, channel, base)))).weights();
  };
  const std::shared_ptr<void> reading = layout.read_from(stored);
  const std::unique_ptr<Plan> plan = plan_in_layout();
  if (!settle_global_scales(*plan)) return;
  const std::vector<Share> shares = shares_of(*plan, layout.tensors());
  part_->base = base;

  memory_.last_part.reset();
  std::optional<ShareCopy> copy = std::exchange(memory_.copy, std::nullopt);
  if (copy && copy->has_room_for(shares)) return compare(*plan, shares, std::move(*copy), true);
  copy.reset();
  ShareCopy loaded(shares);
  const std::optional<std::string> damage = damage_in([&] { loaded.load(shares, stored(), operation_.job()); });
  if (damage && !may_store_whole()) fail_damaged("{}", *damage);
  if (damage) plan->report.warnings.push_back(*damage + ". So this version is stored whole, which mends the channel");
  compare(*plan, shares, std::move(loaded), !damage);
}

std::shared_ptr<RankPart> PartMaker::after_last_part() {
  if (!memory_.layout || !memory_.copy || version_.snapshot || version_.afresh) return nullptr;
  std::unique_ptr<Plan> plan;
  try {
    plan = plan_in_layout();
  } catch (const KnownLayout::Unknown&) {
    return nullptr;
  }
  if (!settle_global_scales(*plan)) return part_;
  const std::vector<Share> shares = shares_of(*plan, memory_.layout->tensors());
  ShareCopy copy = std::move(*memory_.copy);
  memory_.copy.reset();
  part_->earlier = std::exchange(memory_.last_part, nullptr);
  if (!copy.has_room_for(shares)) return nullptr;
  compare(*plan, shares, std::move(copy), true);
  return part_;
}

std::unique_ptr<Plan> PartMaker::plan_in_layout() {
  KnownLayout& layout = *memory_.layout;
  Target& target = layout.target();
  const TensorSet& set = locate(operation_, publication_.source).loan->set;
  mark_as_sliced(target, std::ranges::any_of(set.tensors, is_partial, &NamedTensor::tensor));
  auto plan = std::make_unique<Plan>(target, target.select_models(options_.model));
  const std::vector<WeightId> lacking = plan_slices(operation_, *plan, publication_, options_);
  part_->description.spared = spared_tensors(*plan, layout.tensors(), lacking);
  return plan;
}

bool PartMaker::settle_global_scales(const Plan& plan) {
  const std::map<std::string, GlobalScale*> scales = global_scales_of(plan);
  for (const auto& [name, scale] : scales) {
    if (memory_.global_scales.contains(name)) scale->set_present(memory_.global_scales.at(name));
  }
  if (version_.peaks.empty()) {
    const TensorSet& set = locate(operation_, publication_.source).loan->set;
    if (std::ranges::none_of(set.tensors, is_partial, &NamedTensor::tensor)) return true;
    for (const auto& [name, scale] : scales) part_->peaks.push_back(scale->held_peak(operation_.job()));
    return scales.empty();
  }
  if (version_.peaks.size() != scales.size())
    fail_usage("{} peaks are given for {} global scales; every rank must name the same quantized weights",
               version_.peaks.size(), scales.size());
  auto peak = version_.peaks.begin();
  for (const auto& [name, scale] : scales) scale->set_peak(*peak++);
  return true;
}

/// `has_base` says that the copy holds the version before. If it does not, the part is only a snapshot.
void PartMaker::compare(Plan& plan, const std::vector<Share>& shares, ShareCopy copy, bool has_base) {
  KnownLayout& layout = *memory_.layout;
  PartDescription& description = part_->description;
  Job& job = operation_.job();
  if (has_base) {
    if (options_.max_change) description.moved = measure_shares(plan, shares, copy, job);
    const std::unique_ptr<OutputFile> file = OutputFile::scratch("a part of a delta");
    description.values_changed = copy.advance(shares, plan.source(), layout.tensors(), *file, job);
    part_->delta = file_bytes(file->file().duplicate());
  } else {
    copy.fill(shares, job);
  }
  operation_.finish(plan.report.warnings, [&] { judge(plan, operation_.rules()); });
  description.adapters = layout.target().provenance.adapters = plan.provenance.adapters;
  part_->report = std::move(plan.report);
  for (const auto& [name, scale] : global_scales_of(plan)) memory_.global_scales[name] = scale->value();
  // An archive has checksums of whole entries, so its snapshot cannot be put together from slices.
  const bool can_be_assembled = plan.source().is_checkpoint && description.spared.empty();
  if (!has_base && !can_be_assembled)
    fail_damaged("{} is damaged, and only whole weights from one process can mend it", plan.source().name);
  keep(std::move(copy), may_store_whole() && can_be_assembled);
}

void PartMaker::store_afresh(const std::optional<LogEntry>& last) {
  memory_ = {};
  LogEntry entry{.number = last.value_or(LogEntry()).number + 1, .version = version_.name};
  FreshVersion fresh(operation_, publication_, options_, {.entry = last}, entry);
  const Extraction& extraction = fresh.main_tensors();
  PartDescription& description = part_->description;
  description = {.metadata = extraction.metadata, .cast = fresh.cast()};
  for (const OutputTensor& tensor : extraction.tensors)
    description.tensors.push_back({tensor.name, tensor.dtype, tensor.values.shape});
  const std::vector<Share> shares = shares_of(extraction.tensors);
  ShareCopy copy(shares);
  copy.fill(shares, operation_.job());
  ChangeReport report;
  operation_.finish(report.warnings, [&] { fresh.conclude(report); });
  std::ranges::move(part_->report.warnings, std::back_inserter(report.warnings));
  part_->report = std::move(report);
  part_->base.reset();
  keep(std::move(copy), true);
}

// A snapshot's part goes into a file, so that the copy can take the next version while the part is being stored.
void PartMaker::keep(ShareCopy copy, bool is_snapshot) {
  part_->description.shares = copy.offsets();
  if (is_snapshot) {
    const std::unique_ptr<OutputFile> file = OutputFile::scratch("a part of a snapshot");
    file->write(0, {copy.bytes().memory(), copy.bytes().size()});
    part_->snapshot = file_bytes(file->file().duplicate());
  }
  if (version_.dry_run) return;
  memory_.copy = std::move(copy);
  memory_.last_part = part_->trace;
}

}  // namespace pt2kit
