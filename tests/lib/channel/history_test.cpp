#include <thread>
#include "pt2kit/channel.h"
#include "pt2kit/verify.h"
#include "tests/support/workbench.h"

namespace pt2kit::test {
namespace {

const std::vector<std::string> kWorkbenchNames{"table.weight", "tied.weight", "turned", "all", "part"};

/// A channel, and beside it each version as apply-delta writes it.
struct History : Workbench {
  History() { publisher.publish(archive); }

  void add_version(int64_t form) {
    const Path next = folder / fmt::format("version{}.pt2", versions.size() + 1);
    if (form == 3) {
      const auto old = static_cast<size_t>(pick(random, 0, std::ssize(versions) - 1));
      std::filesystem::copy_file(versions[old], next);
      publisher.revert(std::to_string(old + 1));
    } else {
      const Path delta = form == 0 ? wholes()
                         : form == 1
                             ? lora()
                             : rows({pick(random, 0, 1999), pick(random, 2000, kRows - 1)}, static_cast<float>(files));
      apply_delta(versions.back(), {delta}, next);
      // One that keeps no copy, and makes the other's stale.
      Publisher other(channel, {.keep_copy = false});
      Publisher& chosen = random() % 3 == 0 ? other : publisher;
      if (random() % 2 == 0) {
        chosen.publish(next);
      } else {
        chosen.publish_delta({delta});
      }
    }
    versions.push_back(next);
  }

  void check_holds(const Path& path, size_t number) const {
    for (const std::string& name : kWorkbenchNames)
      CHECK_MESSAGE(bool(values_in(path, name) == values_in(versions[number - 1], name)), name, " of version ", number);
  }

  Path channel = folder / "channel";
  Publisher publisher{channel};
  std::vector<Path> versions{archive};
};

TEST_CASE_FIXTURE(
    History, "a replica jumps between any two versions, with ties, strides and overlaps, before and after a prune") {
  for (int step = 0; step < 14; ++step) add_version(step % 7);
  for (const int64_t first : {1, 6}) {
    if (first > 1) CHECK(prune(channel, {.keep = 10, .grace_seconds = 0}).oldest_version == "6");
    for (int jump = 0; jump < 6; ++jump) {
      const auto number = static_cast<size_t>(pick(random, first, 15));
      if (jump == 3) std::filesystem::remove(folder / "replica");
      pull(channel, folder / "replica", {.at = std::to_string(number)});
      check_holds(folder / "replica", number);
    }
    CHECK(verify(channel).passed());
    CHECK(verify(folder / "replica").passed());
  }
}

TEST_CASE_FIXTURE(History, "a version is a target whose copy has its values and sound CRCs") {
  add_version(2);
  add_version(0);
  apply_delta(Path(channel) += "@3",
              {write_tensors(folder / "idle", {{"part", DType::int32, {3}, values_in(versions[2], "part")}})},
              folder / "out.pt2");
  check_holds(folder / "out.pt2", 3);
}

TEST_SUITE("device") {
  TEST_CASE("live weights reach any version in one commit") {
    on_each_device([](const std::shared_ptr<MemorySpace>& space) {
      History history;
      for (const int64_t form : {2, 0, 2}) history.add_version(form);
      // These did not come from the channel, so the first pull replaces them whole.
      ResidentState model(history.archive, {}, {}, always(space));
      for (const size_t number : {2, 4, 1}) {
        const auto staged = model.prepare_pull(history.channel, std::to_string(number), {});
        CHECK(staged->report.changes.at(0).form == (number == 2 ? "whole" : "packed"));
        model.commit(*staged);
        for (const std::string& name : kWorkbenchNames)
          CHECK(bool(live_values(*space, model, name) == values_in(history.versions[number - 1], name)));
      }
      CHECK(model.prepare_pull(history.channel, "1", {})->is_idle);
    });
  }
}

TEST_SUITE("threads") {
  TEST_CASE("racing publishers lose nothing, while replicas pull and a prune runs") {
    const TemporaryFolder folder;
    const Path channel = folder / "channel";
    Publisher(channel).publish(write_tensors(folder / "first", {{"w", DType::int32, {500}, std::string(2000, '\0')}}));
    std::vector<int32_t> expected(500);
    std::vector<std::jthread> threads;
    std::atomic<int> failures = 0;
    for (int32_t writer = 0; writer < 3; ++writer) {
      for (int32_t at = writer; at < 12; at += 3) expected[static_cast<size_t>(at)] = at + 1;
      threads.emplace_back([&, writer] {
        Publisher publisher(channel, {.keep_copy = writer > 0});
        for (int32_t at = writer; at < 12; at += 3) {
          const Path delta = write_tensors(folder / fmt::format("delta{}", at),
                                           {{"w.indices", DType::int32, {1}, packed<int32_t>({at})},
                                            {"w.values", DType::int32, {1}, packed<int32_t>({at + 1})}});
          const std::string failure = error_of([&] {
            publisher.publish_delta({delta});
            pull(channel, folder / "replica");
            prune(channel, {.keep = 2});
          });
          if (failure != "no error") failures += std::fputs(failure.c_str(), stderr) >= 0 ? 1 : 2;
        }
      });
    }
    threads.clear();
    CHECK(failures == 0);
    CHECK(pull(channel, folder / "replica").version == "13");
    CHECK(values_in(folder / "replica", "w") == packed(expected));
  }
}

}  // namespace
}  // namespace pt2kit::test
