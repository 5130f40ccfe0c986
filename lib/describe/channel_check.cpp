#include "lib/describe/channel_check.h"

#include "formats/channel/route.h"
#include "formats/support/text.h"
#include "lib/describe/checks.h"

namespace pt2kit {
namespace {

class ChannelCheck {
 public:
  ChannelCheck(Channel& channel, Job& job, VerifyReport& report)
      : channel_(channel), job_(job), report_(report), prune_(channel.newest_prune()) {}

  bool run() {
    check_logs();
    std::vector<uint64_t> kept;
    passes(channel_.name(), [&] { kept = channel_.kept_numbers(prune_); });
    std::vector<std::string> lost;
    uint64_t last_lost = 0;
    for (const uint64_t number : kept) {
      if (check_version(number)) continue;
      lost.push_back(printable(name_of(number)));
      last_lost = number;
    }
    const uint64_t newest = channel_.log_end().number;
    if (!lost.empty())
      add_fault(
          report_, channel_.name(), fmt::format("{} lost: {}", counted(lost.size(), "version"), first_few(lost)),
          last_lost == newest
              ? "publish whole weights, which mends the channel for its followers"
              : fmt::format("the newest version is sound. 'pt2 prune --keep {}' gives up the lost ones, once no tag "
                            "names them",
                            newest - std::max(last_lost, prune_.first - 1)));
    return !kept.empty() && last_lost != newest;
  }

 private:
  /// A store that cannot be reached gives no answer. Each fault is reported once.
  template <typename Check>
  bool passes(const std::string& subject, const Check& check, bool is_fault = true) {
    try {
      check();
      return true;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::invalid) throw;
      if (reported_.insert(error.what()).second)
        add_finding(report_, is_fault, subject, error.what(), is_fault ? kMendChannel : "no version is lost by that");
      return false;
    }
  }

  std::string name_of(uint64_t number) {
    std::string name = fmt::format("#{}", number);
    damage_in([&] { name = channel_.entry(number).version; });
    return name;
  }

  template <typename Kind>
  void check_log(const LogEnd<Kind>& end, uint64_t first) {
    passes(channel_.name(), [&] { end.sound(); });
    passes(channel_.name(), [&] {
      if (channel_.last_listed(Kind::kFolder) > end.number) channel_.read<Kind>(end.number + 1);
    });
    for (uint64_t number = std::max(first, end.number - std::min(end.number, kLongestChain) + 1); number <= end.number;
         ++number)
      passes(channel_.name(), [&] { channel_.read<Kind>(number); }, false);
  }

  void check_logs() {
    check_log(channel_.log_end(), channel_.log_end().number);
    check_log(channel_.prunes_end(), 1);
    check_log(channel_.tags_end(), 1);
    const TagRecord newest = channel_.tags_end().last.value_or(TagRecord());
    for (const auto& [name, tag] : newest.tags)
      passes("the tag " + printable(name), [&name = name, this] { channel_.version(name); });
  }

  bool is_manifest_sound(const std::string& subject, const StoredObject& manifest) {
    const auto [found, is_new] = manifests_.try_emplace(manifest.name);
    if (!is_new) return found->second;
    return found->second = passes(subject, [&] {
             const Snapshot snapshot = Snapshot::read(channel_, manifest);
             snapshot.check(channel_, job_);
             report_.bytes_checked += snapshot.bytes();
           });
  }

  /// Whether an entry's weights can be made from its snapshot, or from the entry that its delta changes.
  bool has_weights(uint64_t number, uint64_t depth = 0) {
    if (const auto known = weights_.find(number); known != weights_.end()) return known->second;
    const std::string subject = "version " + printable(name_of(number));
    const LogEntry* entry = nullptr;
    if (depth > kLongestChain + 1 || !passes(subject, [&] { entry = &channel_.entry(number); })) return false;
    const std::optional<StoredObject> manifest = prune_.snapshot_of(*entry);
    const bool has_snapshot = manifest && is_manifest_sound(subject, *manifest);
    // What comes before the oldest snapshot has been deleted.
    if (entry->from == 0 || (manifest && (number <= prune_.first || entry->from < prune_.first)))
      return weights_[number] = has_snapshot;
    const bool has_source = has_weights(entry->from, depth + 1);
    const bool has_delta = passes(subject, [&] {
      channel_.source_of(*entry, entry->from);
      report_.bytes_checked += fetch_deltas(channel_, {{entry}}, *entry, job_)->payloads->size();
    });
    return weights_[number] = has_snapshot || (has_source && has_delta);
  }

  bool check_version(uint64_t number) {
    if (!has_weights(number)) return false;
    const LogEntry& entry = channel_.entry(number);
    const std::string subject = "version " + printable(entry.version);
    const auto check_name = [&] {
      if (channel_.number_of(entry.version) < number)
        fail_damaged("{} is missing or names another entry, so the version is reached only as #{}",
                     channel_.name_of_file(name_key(entry.version)), number);
    };
    passes(subject, check_name, false);
    return !entry.files || is_manifest_sound(subject, *entry.files);
  }

  Channel& channel_;
  Job& job_;
  VerifyReport& report_;
  PruneRecord prune_;
  std::set<std::string> reported_;
  std::map<std::string, bool> manifests_;
  std::map<uint64_t, bool> weights_;
};

}  // namespace

bool check_channel(Channel& channel, Job& job, VerifyReport& report) {
  return ChannelCheck(channel, job, report).run();
}

}  // namespace pt2kit
