#include "pt2kit/channel.h"
#include "pt2kit/inspect.h"
#include "pt2kit/verify.h"
#include "tests/support/io_faults.h"
#include "tests/support/workbench.h"

namespace pt2kit::test {
namespace {

namespace fs = std::filesystem;

/// Version N of a checkpoint or an archive has N in its first few values.
struct SmallChannel {
  static std::string values_of(int version) {
    std::vector<float> values(400);
    std::fill_n(values.begin(), version, static_cast<float>(version));
    return packed(values);
  }

  Path source(int version) const {
    const Path path = folder / fmt::format("source{}", version);
    if (is_present(path)) return path;
    if (is_archive) {
      write_archive(path, {{"w", DType::float32, Layout::row_major({400}), 0}}, {values_of(version)});
      return path;
    }
    fs::create_directories(path / "more");
    write_file(path / "more/notes.txt", "kept");
    write_tensors(path / "model.safetensors", {{"w", DType::float32, {400}, values_of(version)}});
    return path;
  }

  void publish(int version) const {
    Publisher(channel, {.keep_copy = false, .include = {"more"}})
        .publish(source(version), std::to_string(version), kOneThread);
  }

  void begin_with(int versions) const {
    for (const Path& path : {channel, replica}) fs::remove_all(path);
    source(versions + 1);
    for (int version = 1; version <= versions; ++version) publish(version);
  }

  /// How many versions a channel holds before the delta that brings its second snapshot.
  int versions_before_snapshot() const {
    begin_with(2);
    while (inspect(channel).versions.back().snapshot_bytes == 0) publish(newest() + 1);
    return newest() - 1;
  }

  int newest() const {
    const std::string failure = kind_and_error_of([&] { inspect(channel); });
    const bool is_empty = failure.starts_with("not_found") || failure.find("holds no checkpoint") != std::string::npos;
    return is_empty ? 0 : std::stoi(inspect(channel).version.value_or(""));
  }

  void check_pulls(int version) const {
    CHECK(pull(channel, replica, {}, kOneThread).version == std::to_string(version));
    CHECK(values_in(replica, "w") == values_of(version));
    CHECK(inspect(replica).version == std::to_string(version));
    CHECK(bool(is_archive || (read_file(replica / "more/notes.txt") == "kept" && list_folder(replica).size() == 3)));
  }

  /// Runs `work` with each of its writes, syncs and renames in turn as its last.
  static void at_each_step(IoFault::Kind kind, const std::function<void()>& reset, const std::function<void()>& work,
                           const std::function<void(bool)>& check) {
    int64_t call = 0;
    for (bool struck = true; struck; ++call) {
      INFO("call ", call);
      reset();
      bool succeeded = false;
      if (kind == IoFault::Kind::error || kind == IoFault::Kind::dead_disk) {
        arm({kind, call});
        succeeded = error_of(work) == "no error";
        struck = disarm();
      } else {
        struck = crashes({kind, call, static_cast<uint64_t>(call)}, work);
      }
      check(succeeded);
    }
    CHECK(call > 4);
  }

  TemporaryFolder folder;
  Path channel = folder / "channel";
  Path replica = folder / "replica";
  bool is_archive = false;
  bool is_in_place = false;
};

TEST_CASE_FIXTURE(SmallChannel, "a publisher that fails or is killed at any step leaves the old history or the new") {
  for (const auto kind : {IoFault::Kind::error, IoFault::Kind::power_loss}) {
    // The first version, a delta, and a delta with a snapshot.
    for (const int before : {0, 1, versions_before_snapshot()}) {
      at_each_step(
          kind, [&] { begin_with(before); }, [&] { publish(before + 1); },
          [&](bool succeeded) {
            const int found = newest();
            CHECK((found == before + 1 || (found == before && !succeeded)));
            if (found == before) publish(before + 1);
            CHECK((inspect(channel).versions.back().snapshot_bytes > 0) == (before != 1));
            publish(before + 2);
            CHECK(inspect(Path(channel) += fmt::format("@{}", before + 1)).version == std::to_string(before + 1));
            CHECK(verify(channel).passed());
            check_pulls(before + 2);
          });
    }
  }
}

TEST_CASE_FIXTURE(
    SmallChannel,
    "a replica that is killed at any step of a pull is one version, or says that it is none, and recovers") {
  SUBCASE("a checkpoint") {}
  SUBCASE("an archive") { is_archive = true; }
  SUBCASE("a checkpoint in place") { is_in_place = true; }
  SUBCASE("an archive in place") { is_archive = is_in_place = true; }
  begin_with(3);
  for (const std::string start : {"nothing", "an empty folder", "1"}) {
    if ((is_archive && start == "an empty folder") || (is_in_place && start != "1")) continue;
    const auto reset = [&] {
      fs::remove_all(replica);
      if (start == "1") pull(channel, replica, {.at = "1"});
      if (start == "an empty folder") fs::create_directory(replica);
    };
    for (const auto kind : {IoFault::Kind::error, IoFault::Kind::power_loss}) {
      const auto check = [&](bool succeeded) {
        std::string found;
        if (error_of([&] { inspect(replica), found = values_in(replica, "w"); }) == "no error")
          CHECK(bool(found == values_of(3) || (start == "1" && found == values_of(1))));
        if (start == "1" && !is_in_place) CHECK_FALSE(found.empty());
        if (succeeded) CHECK(found == values_of(3));
        check_pulls(3);
        CHECK_FALSE(is_present(folder / ".replica.pt2-pulling"));
      };
      at_each_step(kind, reset, [&] { pull(channel, replica, {.in_place = is_in_place}, kOneThread); }, check);
    }
  }
}

TEST_CASE_FIXTURE(SmallChannel, "a first pull to one safetensors file recovers from a kill at any step") {
  Publisher(channel).publish(source(1) / "model.safetensors");
  const Path file = folder / "replica.safetensors";
  at_each_step(
      IoFault::Kind::kill, [&] { fs::remove(file), fs::remove(Path(file) += ".pt2-version"); },
      [&] { pull(channel, file, {}, kOneThread); },
      [&](bool /*succeeded*/) {
        pull(channel, file);
        CHECK(values_in(file, "w") == values_of(1));
      });
}

TEST_CASE_FIXTURE(SmallChannel,
                  "a prune that is killed at any step breaks nothing, and the next one leaves no litter") {
  at_each_step(
      IoFault::Kind::kill, [&] { begin_with(3); }, [&] { prune(channel, {.keep = 2}, kOneThread); },
      [&](bool /*succeeded*/) {
        CHECK(verify(channel).passed());
        prune(channel, {.keep = 2, .grace_seconds = 0});
        std::vector<Path> objects = list_folder(channel / "objects");
        std::erase_if(objects, &OutputFile::is_temporary);
        CHECK(objects.size() == 5);  // A manifest, its two files, and two deltas.
        check_pulls(3);
      });
}

}  // namespace
}  // namespace pt2kit::test
