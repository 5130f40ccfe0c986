#include "lib/channel/parts/known_layout.h"

#include "lib/channel/weight_copy.h"
#include "lib/open/open_target.h"

namespace pt2kit {

/// Only the thread that plans reads these values.
struct KnownLayout::Values {
  std::function<const Target&()> version;
  std::map<std::tuple<size_t, uint64_t, uint64_t>, std::string> kept;  // The key is a storage, an offset and a size.
};

class KnownLayout::KeptBytes final : public ByteSource {
 public:
  KeptBytes(const ByteSource& like, size_t storage, std::shared_ptr<Values> values)
      : ByteSource(like.name(), like.size()), storage_(storage), values_(std::move(values)) {}

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    const std::tuple key(storage_, offset, out.size());
    if (!values_->kept.contains(key)) {
      if (!values_->version) throw Unknown();
      values_->kept.emplace(key, values_->version().storages.at(storage_).bytes->read_string(offset, out.size()));
    }
    std::ranges::copy(as_bytes(values_->kept.at(key)), out.begin());
  }

  size_t storage_;
  std::shared_ptr<Values> values_;
};

Target KnownLayout::detached(Target target, const std::shared_ptr<Values>& values) {
  for (size_t index = 0; index < target.storages.size(); ++index)
    target.storages[index] = {std::make_shared<KeptBytes>(*target.storages[index].bytes, index, values)};
  read_opaque_weights(target);
  return target;
}

KnownLayout::KnownLayout(Operation& operation, const std::shared_ptr<Channel>& channel, const LogEntry& entry)
    : channel_id_(channel->id()),
      files_at_(entry.files_at),
      values_(std::make_shared<Values>()),
      target_(detached(open_model(operation, locate(operation, channel, entry, Needs::names)).weights(), values_)),
      tensors_(target_) {
  target_.name = channel->name();
}

bool KnownLayout::fits(const Channel& channel, const LogEntry& entry) const {
  return channel.id() == channel_id_ && entry.files_at == files_at_;
}

std::shared_ptr<void> KnownLayout::read_from(std::function<const Target&()> version) {
  values_->version = std::move(version);
  return {nullptr, [values = values_](void*) { values->version = nullptr; }};
}

}  // namespace pt2kit
