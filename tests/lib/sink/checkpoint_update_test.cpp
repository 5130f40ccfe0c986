#include "pt2kit/apply_delta.h"
#include "pt2kit/inspect.h"
#include "pt2kit/verify.h"
#include "tests/support/io_faults.h"
#include "tests/support/targets.h"
#include "tests/support/workbench.h"

namespace pt2kit::test {
namespace {

/// Three shards, of which an update changes two, with an undo and a version before and after. The update also
/// replaces the config and adds a file.
struct ShardedUpdate {
  using Files = std::map<std::string, std::string>;

  ShardedUpdate() {
    std::filesystem::create_directory(path);
    for (const std::string name : {"a", "b", "c"})
      write_tensors(path / (name + ".safetensors"), {floats_named(name, Floats(40, 1))});
    write_file(path / "model.safetensors.index.json",
               R"({"weight_map": {"a": "a.safetensors", "b": "b.safetensors", "c": "c.safetensors"}})");
    write_file(path / "config.json", R"({"rope_theta": 10})");
    apply_delta_in_place(path, {write_tensors(folder / "idle", {floats_named("a", Floats(40, 1))})}, {.version = "1"});
    before = files();
    Floats sparse(40, 1);
    sparse[2] = sparse[37] = 5;
    std::filesystem::create_directory(folder / "delta");
    write_file(folder / "delta/config.json", R"({"rope_theta": 20})");
    write_file(folder / "delta/merges.txt", "a b");
    write_tensors(folder / "delta/model.safetensors", {floats_named("b", sparse), floats_named("c", Floats(40, 3))},
                  {{"pt2kit.version", "2"}});
    apply();
    after = files();
    REQUIRE(values_in(path, "b") == packed(sparse));
    REQUIRE(after.at("config.json") == R"({"rope_theta": 20})");
    REQUIRE(after.contains("merges.txt"));
    REQUIRE(verify(path).findings.empty());
    REQUIRE(inspect(path).version == "2");
  }

  Files files() const {
    Files found;
    for (const auto& item : std::filesystem::directory_iterator(path)) {
      const std::string name = item.path().filename();
      if (!name.starts_with('.') && !name.ends_with("journal") && !name.ends_with(".pt2-next"))
        found[name] = read_file(item.path());
    }
    return found;
  }

  void reset() const {
    for (const auto& [name, content] : before) write_file(path / name, content);
    std::filesystem::remove(path / "merges.txt");
    std::filesystem::remove(folder / "undo");
  }

  void apply() const { apply_delta_in_place(path, {folder / "delta"}, {.save_undo = folder / "undo"}, kOneThread); }
  void run_next_writer() const { apply_delta(path, {folder / "idle"}, folder / "copy", {}, kOneThread); }

  void check_recovers() const {
    const Files left = files();
    const bool is_whole = left == before || left == after;
    if (!is_whole) CHECK_FAILS(inspect(path), "in-place update");
    run_next_writer();
    CHECK(bool(is_whole ? files() == left : files() == before || files() == after));
    if (files() == after) CHECK(std::filesystem::exists(folder / "undo"));
    CHECK_FALSE(std::filesystem::exists(path / "model.safetensors.index.json.pt2-journal"));
  }

  TemporaryFolder folder;
  Path path = folder / "model";
  Files before;
  Files after;
};

TEST_CASE_FIXTURE(ShardedUpdate, "an update of shards survives a failure of each write and sync") {
  for (const auto kind : {IoFault::Kind::error, IoFault::Kind::dead_disk}) {
    int64_t call = 0;
    for (bool struck = true; struck; ++call) {
      INFO("call ", call);
      reset();
      arm({kind, call});
      const bool succeeded = error_of([&] { apply(); }) == "no error";
      struck = disarm();
      if (succeeded || kind == IoFault::Kind::error) {
        CHECK(bool(files() == (succeeded ? after : before)));
        CHECK(std::filesystem::exists(folder / "undo") == succeeded);
      }
      check_recovers();
    }
    CHECK(call > 25);
  }
}

TEST_CASE_FIXTURE(ShardedUpdate, "an update of shards survives a kill or a power loss at each write and sync") {
  for (uint64_t seed = 0; seed < 3; ++seed) {
    int64_t call = 0;
    for (bool crashed = true; crashed; ++call) {
      INFO("seed ", seed, ", call ", call);
      reset();
      crashed = crashes({seed == 0 ? IoFault::Kind::kill : IoFault::Kind::power_loss, call,
                         seed * 1000 + static_cast<uint64_t>(call)},
                        [&] { apply(); });
      crashes({IoFault::Kind::power_loss, (call + static_cast<int64_t>(seed) * 4) % 13, seed},
              [&] { run_next_writer(); });
      check_recovers();
    }
    CHECK(call > 25);
  }
}

TEST_CASE_FIXTURE(ShardedUpdate, "a journal is not replayed onto shards that have been replaced since") {
  for (int64_t call = 0; error_of([&] { inspect(path); }) == "no error"; ++call) {
    reset();
    std::filesystem::remove(path / "model.safetensors.index.json.pt2-journal");
    REQUIRE(crashes({IoFault::Kind::kill, call}, [&] { apply(); }));
  }
  for (const auto& [name, content] : after) write_file(path / name, content);
  run_next_writer();
  CHECK(bool(files() == after));
}

}  // namespace
}  // namespace pt2kit::test
