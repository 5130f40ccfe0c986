#include "pt2kit/apply_delta.h"
#include "pt2kit/inspect.h"
#include "pt2kit/materialize.h"
#include "pt2kit/verify.h"
#include "tests/support/check.h"
#include "tests/support/io_faults.h"
#include "tests/support/workbench.h"

namespace pt2kit::test {
namespace {

/// An archive whose weights lie in a nested zip, so that an update has two CRCs to mend.
struct Update {
  explicit Update(bool with_version) {
    const std::string rows = packed<int64_t>({11, 0});
    write_tensors(delta,
                  {{"words.weight.rows", DType::int64, {2}, rows},
                   {"words.weight.values", DType::float32, {2, 6}, std::string(48, '\1')},
                   {"offset", DType::float32, {12}, std::string(48, '\2')}},
                  with_version ? std::map<std::string, std::string>{{"pt2kit.version", "v2"}}
                               : std::map<std::string, std::string>());
    reset();
    apply();
    after = read_file(archive);
    REQUIRE(verify(archive).passed());
    REQUIRE(inspect(archive).version.has_value() == with_version);
  }

  void reset() const { write_file(archive, before); }
  void apply() const { apply_delta_in_place(archive, {delta}, {}, kOneThread); }
  void run_next_writer() const { materialize(archive, folder / "copy.pt2", {}, kOneThread); }

  /// Whatever state it is left in, it is old, or new, or refused by readers until a writer makes it old again.
  void check_recovers() const {
    const std::string left = read_file(archive);
    const bool is_whole = left == before || left == after;
    if (!is_whole) {
      CHECK_FAILS(inspect(archive), "in-place update");
      CHECK(read_file(archive) == left);
    }
    run_next_writer();
    CHECK(bool(read_file(archive) == (is_whole ? left : before)));
    CHECK_FALSE(std::filesystem::exists(folder / "a.pt2.pt2-journal"));
  }

  TemporaryFolder folder;
  Path archive = folder / "a.pt2";
  Path delta = folder / "delta";
  std::string before = read_file(fixture("older/torch-2.8.pt2"));
  std::string after;
};

TEST_CASE("an in-place update survives a failure of each write and sync") {
  for (const bool with_version : {false, true}) {
    const Update update(with_version);
    for (const auto kind : {IoFault::Kind::error, IoFault::Kind::dead_disk}) {
      int64_t call = 0;
      for (bool struck = true; struck; ++call) {
        INFO("call ", call);
        update.reset();
        arm({kind, call});
        const bool succeeded = error_of([&] { update.apply(); }) == "no error";
        struck = disarm();
        if (succeeded || kind == IoFault::Kind::error)
          CHECK(bool(read_file(update.archive) == (succeeded ? update.after : update.before)));
        update.check_recovers();
      }
      CHECK(call > 12);
    }
  }
}

TEST_CASE("an in-place update survives a kill or a power loss at each write and sync") {
  for (const bool with_version : {false, true}) {
    const Update update(with_version);
    for (uint64_t seed = 0; seed < 4; ++seed) {
      int64_t call = 0;
      for (bool crashed = true; crashed; ++call) {
        INFO("seed ", seed, ", call ", call);
        update.reset();
        crashed = crashes({seed == 0 ? IoFault::Kind::kill : IoFault::Kind::power_loss, call,
                           seed * 1000 + static_cast<uint64_t>(call)},
                          [&] { update.apply(); });
        // The rollback loses its power too.
        crashes({IoFault::Kind::power_loss, (call + static_cast<int64_t>(seed) * 4) % 13, seed},
                [&] { update.run_next_writer(); });
        update.check_recovers();
      }
      CHECK(call > 12);
    }
  }
}

TEST_CASE("a journal is not replayed onto an archive that has been replaced since") {
  const Update update(false);
  for (int64_t call = 0; error_of([&] { inspect(update.archive); }) == "no error"; ++call) {
    update.reset();
    REQUIRE(crashes({IoFault::Kind::kill, call}, [&] { update.apply(); }));
  }
  write_file(update.archive, update.after);
  update.run_next_writer();
  CHECK(bool(read_file(update.archive) == update.after));
}

}  // namespace
}  // namespace pt2kit::test
