#include "tests/fuzz/folder_targets.h"

#include "formats/io/sha256.h"
#include "pt2kit/channel.h"
#include "pt2kit/verify.h"
#include "tests/fuzz/workspace.h"

namespace pt2kit::test {
namespace {

/// Makes a record's own hash right, and those that later records give for it.
class RecordMender {
 public:
  void operator()(const std::string& /*name*/, std::string& content) {
    constexpr size_t kHashAt = 11;
    constexpr size_t kHashedFrom = 77;
    if (!content.starts_with(R"({"sha256":")") || content.size() < kHashedFrom) return;
    for (const auto& [old, next] : hashes_) {
      if (const size_t at = content.find(old, kHashedFrom); at != std::string::npos)
        content.replace(at, old.size(), next);
    }
    const std::string hash = sha256_of(as_bytes(std::string_view(content).substr(kHashedFrom)));
    hashes_[content.substr(kHashAt, hash.size())] = hash;
    content.replace(kHashAt, hash.size(), hash);
  }

 private:
  std::map<std::string, std::string> hashes_;
};

}  // namespace

bool fuzz_distcp(std::string_view input) {
  InspectReport report;
  return read_as_source(folder_of_bundle(input), report);
}

bool fuzz_xor(std::string_view input) {
  const Path folder = folder_of_bundle(input);
  succeeds([&] { inspect(folder, {}, kSerial); });
  return succeeds([&] { check_delta(fixture("v1/old.pt2"), {folder}, {{.allow = {"unread"}}}, kSerial); });
}

bool fuzz_channel(std::string_view input) {
  const Path channel = folder_of_bundle(input, RecordMender());
  const Path replica = scratch("replica");
  InspectReport report;
  if (!read_as_source(channel, report) || !is_small(report)) return false;
  succeeds([&] { verify(channel, {}, kSerial); });
  std::filesystem::remove_all(replica);
  saved_as("replica", read_file(fixture("v1/replica.pt2")));
  const bool pulled = succeeds([&] { pull(channel, replica, {}, kSerial); });
  require(succeeds([&] { inspect(replica, {}, kSerial); }), "a replica opens after a pull, whether or not that failed");
  // The replica above is an archive, which takes no channel of a checkpoint.
  std::filesystem::remove_all(replica);
  const bool pulled_afresh = !pulled && succeeds([&] { pull(channel, replica, {}, kSerial); });
  succeeds([&] { status(channel, {}, kSerial); });
  succeeds([&] { pull(channel.string() + "@stable", replica, {}, kSerial); });
  succeeds([&] { prune(channel, {.keep = 1, .grace_seconds = 0}, kSerial); });
  return pulled || pulled_afresh;
}

bool fuzz_replica(std::string_view input) {
  const Path replica = folder_of_bundle(input);
  const bool pulled = succeeds([&] { pull(fixture("v6/channel"), replica, {}, kSerial); });
  require(!pulled || succeeds([&] { inspect(replica, {}, kSerial); }), "a replica opens after a pull");
  return pulled;
}

bool fuzz_shards(std::string_view input) {
  const Path folder = folder_of_bundle(input, [](const std::string& name, std::string& content) {
    if (name.ends_with(".pt2-journal")) content = with_mended_crcs(content);
  });
  succeeds([&] { inspect(folder, {}, kSerial); });
  const bool updated =
      std::ranges::any_of(std::array{"v2/old.safetensors", "v5/carrying.safetensors"}, [&](const char* delta) {
        return succeeds([&] { apply_delta_in_place(folder, {fixture(delta)}, {}, kSerial); });
      });
  require(!updated || succeeds([&] { inspect(folder, {}, kSerial); }), "a checkpoint opens after an in-place update");
  return updated;
}

}  // namespace pt2kit::test
