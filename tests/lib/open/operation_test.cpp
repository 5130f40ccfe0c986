#include "lib/open/operation.h"
#include <fcntl.h>
#include "tests/support/check.h"
#include "tests/support/io_faults.h"

namespace pt2kit::test {
namespace {

struct Running {
  Running() { write_file(folder / "in", "input"); }

  void create(const std::string& name) { operation.create(folder / name).write(0, as_bytes("new")); }

  /// "NAME=CONTENT " for each file.
  std::string files() const {
    std::set<Path> paths(std::filesystem::directory_iterator(folder / ""), {});
    std::string text;
    for (const Path& path : paths) text += path.filename().string() + "=" + read_file(path) + " ";
    return text;
  }

  TemporaryFolder folder;
  std::optional<Operation> running{Execution()};
  Operation& operation = running.value();
  std::vector<std::string> warnings;
};

TEST_CASE_FIXTURE(Running, "an output replaces no input but the target, under any name") {
  operation.inputs().open(folder / "in");
  std::filesystem::create_symlink("in", folder / "soft");
  std::filesystem::create_hard_link(folder / "in", folder / "hard");
  for (const char* name : {"in", "soft", "hard"}) CHECK_FAILS_AS(create(name), usage, "would replace");
  operation.hold_target(folder / "in", {});
  CHECK_FAILS_AS(create("in"), usage, "would replace");
  operation.hold_target(folder / "in", folder / "in");
  create("in");
  CHECK(read_file(folder / "in") == "input");
  operation.finish(warnings);
  CHECK(read_file(folder / "in") == "new");
}

TEST_CASE_FIXTURE(Running, "an output never lands in a folder that is an input") {
  operation.inputs().take_folder(folder / "");
  CHECK_FAILS_AS(create("below/out"), usage, "inside");
}

TEST_CASE_FIXTURE(Running, "nothing is published after a refusal, or after an input changed") {
  operation.inputs().open(folder / "in");
  create("out");
  bool updated = false;
  operation.defer([&] { updated = true; });
  CHECK_FAILS(operation.finish(warnings, [] { refuse("no"); }), "no");
  File::open(folder / "in", O_RDWR).write(5, as_bytes("!"));
  CHECK_FAILS_AS(operation.finish(warnings), conflict, "changed");
  CHECK(files() == "in=input! ");
  CHECK_FALSE(updated);
}

TEST_CASE("several outputs appear together or not at all, whichever call fails") {
  int failures = 0;
  for (int64_t call = 0;; ++call) {
    INFO("call ", call);
    Running run;
    for (const char* name : {"a", "c"}) write_file(run.folder / name, "old");
    for (const char* name : {"a", "b", "c"}) run.create(name);
    arm({.calls_before = call});
    const bool failed = error_of([&] { run.operation.finish(run.warnings); }) != "no error";
    const bool struck = disarm();
    run.running.reset();
    failures += failed ? 1 : 0;
    CHECK(run.files().ends_with(failed ? "a=old c=old in=input " : "a=new b=new c=new in=input "));
    CHECK((!failed || run.files().starts_with("a=")));
    if (!struck) break;
  }
  CHECK(failures >= 8);
}

}  // namespace
}  // namespace pt2kit::test
