#include "lib/channel/publisher_state.h"

namespace pt2kit {

Publisher::Publisher(const Path& channel, const PublishOptions& options)
    : state_(with_error_kinds([&] { return std::make_shared<PublisherState>(channel, options); })) {}

PublishReport Publisher::publish(const Path& source, const NewVersion& version, const Execution& execution) {
  if (source.empty()) fail_usage("no source was given");
  return with_error_kinds([&] { return state_->publish({.source = source, .version = version}, execution); });
}

PublishReport Publisher::publish_delta(const DeltaPaths& deltas, const NewVersion& version,
                                       const Execution& execution) {
  if (deltas.empty()) fail_usage("no delta was given");
  return with_error_kinds([&] { return state_->publish({.deltas = deltas, .version = version}, execution); });
}

PublishReport Publisher::publish_delta_on(const std::string& old_version, const DeltaPaths& deltas,
                                          const NewVersion& version, const Execution& execution) {
  return with_error_kinds(
      [&] { return state_->publish({.deltas = deltas, .reverted = old_version, .version = version}, execution); });
}

PublishReport Publisher::revert(const std::string& old_version, const NewVersion& version, const Execution& execution) {
  return publish_delta_on(old_version, {}, version, execution);
}

const ChangeReport& PreparedPart::report() const { return part_->report; }
const std::vector<float>& PreparedPart::peaks() const { return part_->peaks; }

PreparedPart Publisher::prepare_part(const Path& slices, const NewVersion& version, const Execution& execution) {
  return with_error_kinds([&] { return PreparedPart(state_->prepare_part(slices, version, execution)); });
}

std::optional<PreparedPart> Publisher::prepare_next_part(const Path& slices, const NewVersion& version,
                                                         const Execution& execution) {
  std::shared_ptr<RankPart> part =
      with_error_kinds([&] { return state_->prepare_next_part(slices, version, execution); });
  return part ? std::optional(PreparedPart(std::move(part))) : std::nullopt;
}

std::string Publisher::write_part(const PreparedPart& part, const Execution& execution) {
  return operate(execution, OnDamage::fail,
                 [&](Operation& operation) { return write_rank_part(operation, *part.part_); });
}

PublishReport Publisher::commit_parts(const std::vector<std::string>& descriptions, const NewVersion& version,
                                      const Execution& execution) {
  return with_error_kinds([&] { return state_->commit_parts(descriptions, version, execution); });
}

}  // namespace pt2kit
