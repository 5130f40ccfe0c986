#include "lib/channel/publisher_state.h"

#include "formats/channel/route.h"
#include "formats/packed/packed_file.h"
#include "formats/support/text.h"
#include "lib/channel/channel_sink.h"
#include "lib/channel/first_version.h"
#include "lib/extract/dtype_choice.h"

namespace pt2kit {
namespace {

void check_version_text(const std::string& version) {
  if (version.size() > kVersionBytes || version.find('\0') != std::string::npos || !is_utf8(version))
    fail_usage("a version is UTF-8 text of at most {} bytes, with no null character", kVersionBytes);
}

void check_unused(Channel& channel, const std::string& version, bool is_given) {
  check_version_text(version);
  // A later entry means that this attempt will lose its race, and the next attempt looks again.
  if (const auto number = channel.number_of(version); number && *number <= channel.version({}).number)
    (is_given ? fail_conflict : refuse)("{} has had a version {} already, as its entry {}; {}", channel.name(),
                                        printable(version), *number,
                                        is_given ? "each is used once" : "give this one another with --new-version");
}

void warn_of_other_dtype(const Target& target, const std::string& wanted, ChangeReport& report) {
  const std::optional<DType> dtype = chosen_dtype(wanted);
  if (dtype && std::ranges::none_of(target.tensor_ids(target.select_models({})),
                                    [&](WeightId id) { return target.at(id).meta.dtype == dtype; }))
    report.warnings.push_back(
        fmt::format("the channel did not begin in {}, and keeps its own dtypes", name_of(*dtype)));
}

}  // namespace

PublisherState::PublisherState(Path location, PublishOptions options)
    : location_(std::move(location)), options_(std::move(options)) {
  chosen_dtype(options_.dtype);
  validate_check_names(options_.allow);
  if (!is_url(location_.native())) address_in_folder(location_);
  // A trainer may change its folder later.
  if (options_.keep_copy && !is_url(location_.native())) location_ = std::filesystem::absolute(location_);
}

PublishReport PublisherState::publish(const Publication& publication, const Execution& execution) {
  check_version_text(publication.version);
  std::unique_lock lock(mutex_, std::defer_lock);
  for (const Job waiting(execution, thread_interrupt()); !lock.try_lock();) waiting.pause(0.005);
  is_publishing_ = true;
  const std::shared_ptr<void> at_end(nullptr, [this](void*) { is_publishing_ = false; });
  for (unsigned lost = 1;; ++lost) {
    Operation operation(execution);
    operation.follow(options_, options_.names.exclude);
    if (std::optional<PublishReport> report = try_publish(operation, publication)) return std::move(*report);
    back_off(shown_location(location_), lost, operation.job());
  }
}

std::optional<PublishReport> PublisherState::try_publish(Operation& operation, const Publication& publication) {
  const StoreAddress address = find_address(location_, operation.transfers());
  address.store->check_writable();
  const ChannelName named =
      publication.source.empty() ? open_channel(operation, location_) : find_channel(operation, location_);
  if (named.version)
    fail_usage("a publish follows the newest version, so name the channel {} without one; --revert goes back",
               named.channel->name());
  const bool is_first = !publication.source.empty() && (!named.channel || !named.channel->newest());
  return is_first ? try_first(operation, address, publication) : try_next(operation, named.channel, publication);
}

std::optional<PublishReport> PublisherState::try_first(Operation& operation, const StoreAddress& address,
                                                       const Publication& publication) {
  LogEntry entry{.number = 1, .version = publication.version.empty() ? "1" : publication.version};
  FirstVersion first(operation, publication.source, entry.version, options_);
  entry.adapters = first.adapters();
  const std::shared_ptr<Channel> channel = make_channel(address, operation.transfers());
  if (channel->newest()) return std::nullopt;
  EntryWriter writer(*channel, std::move(entry));
  writer.set_snapshot(write_snapshot(writer.batch, first.files(), operation.job()));
  ChangeReport report;
  operation.defer([&] { writer.commit(report.warnings); });
  operation.finish(report.warnings, [&] { first.conclude(report); });
  return writer.report(std::move(report));
}

std::optional<PublishReport> PublisherState::try_next(Operation& operation, const std::shared_ptr<Channel>& channel,
                                                      const Publication& publication) {
  const LogEntry last = channel->version({});
  if (!publication.version.empty()) check_unused(*channel, publication.version, true);
  if (options_.keep_copy) bring_copy_to(operation, channel, last);
  const std::optional<OpenTarget> opened =
      copy_ ? std::nullopt : std::optional(open_model(operation, locate(operation, channel, last)));
  const Target& target = copy_ ? copy_->target() : opened.value().weights();
  Plan plan(target, target.select_models(publication.reverted ? "" : options_.model));
  const std::optional<std::string> own_version = plan_next_version(operation, channel, plan, publication, options_);
  warn_of_other_dtype(target, options_.dtype, plan.report);
  LogEntry entry{.number = last.number + 1,
                 .parent = last.hash,
                 .version = publication.version,
                 .snapshot_at = last.snapshot_at,
                 .snapshot_bytes = last.snapshot_bytes,
                 .adapters = plan.provenance.adapters};
  if (publication.reverted) entry.reverts_to = channel->version(publication.reverted).number;
  if (entry.version.empty())
    check_unused(*channel, entry.version = own_version.value_or(std::to_string(entry.number)), false);

  ChannelSink sink(channel, last, std::move(entry), copy_);
  return sink.report(carry_out(operation, plan, sink));
}

void PublisherState::bring_copy_to(Operation& operation, const std::shared_ptr<Channel>& channel,
                                   const LogEntry& entry) {
  const std::string entry_id = copy_ ? copy_->target().provenance.channel_entry : "";
  if (entry_id == channel->entry_id_of(entry)) return;
  const std::shared_ptr<const PackedDelta> route = fetch_route(*channel, entry_id, entry, operation.job());
  std::optional<WeightCopy> copy = std::exchange(copy_, std::nullopt);  // A failure leaves no half-changed copy.
  if (copy && route) {
    copy->advance(route, operation.job());
    copy->record(*channel, entry);
  } else {
    copy.reset();
    copy.emplace(open_model(operation, locate(operation, channel, entry)).weights(), operation.job());
  }
  copy_ = std::move(copy);
}

}  // namespace pt2kit
