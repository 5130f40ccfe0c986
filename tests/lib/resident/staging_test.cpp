// Where a delta waits on a GPU, and what a failing GPU leaves behind.

#include "gpu/staging_pool.h"
#include "lib/resident/check_resident.h"
#include "tests/support/workbench.h"

namespace pt2kit::test {
namespace {

struct OnDevice : Workbench {
  std::shared_ptr<SimulatedDevice> device = std::make_shared<SimulatedDevice>();
  ResidentState model{archive, {}, kOneThread, always(make_device_space(device, 1))};

  void check_holds(const DeltaPaths& deltas) const {
    CHECK_FAILS(check_resident(model.weights, archive, deltas, {kAnyBits}), "no error");
  }
};

TEST_CASE_FIXTURE(OnDevice, "staging is kept for the next delta, until it is released") {
  const uint64_t loaded = device->live_bytes(false);
  DeltaPaths deltas = {lora()};
  model.commit(*model.prepare(deltas, {}));
  device->counts.reset();
  for (const Path& delta : {rows({1, 2}, 3), wholes(), lora()})
    model.commit(*model.prepare({deltas.emplace_back(delta)}, {kAnyBits}));
  CHECK(device->counts.allocations + device->counts.frees == 0);

  const auto waiting = model.prepare({deltas.emplace_back(lora())}, {kAnyBits});
  const auto rival = model.prepare({lora()}, {kAnyBits});
  model.release_staging();
  model.commit(*waiting);
  check_holds(deltas);
  waiting->drop_writes();
  rival->drop_writes();
  model.release_staging();
  CHECK(device->live_bytes(false) == loaded);
}

TEST_CASE_FIXTURE(OnDevice, "a delta with no room on the GPU waits in pinned memory, or is refused with the sizes") {
  const DeltaPaths deltas = {packed_step(archive), lora()};
  const uint64_t loaded = device->live_bytes(false);
  device->capacity = loaded + StagingPool::kHeadroomBytes + 100;
  device->pinned_capacity = device->live_bytes(true) + 9000;
  const std::string refusal = error_of([&] { model.prepare({lora()}, {}); });
  for (const char* words : {"needs about 800200 bytes", "268435556 bytes free"}) check_mentions(refusal, words);
  check_holds({});

  device->pinned_capacity += 1 << 30;
  const auto staged = model.prepare(deltas, {});
  check_mentions(staged->report.warnings.at(0), "pinned host memory");
  model.commit(*staged);
  CHECK(device->live_bytes(false) == loaded);
  check_holds(deltas);
}

TEST_CASE_FIXTURE(OnDevice, "a delta spills if an allocation fails, and the next goes to the GPU again") {
  DeltaPaths deltas = {lora()};
  device->refuses_allocations = true;
  auto staged = model.prepare(deltas, {});
  check_mentions(staged->report.warnings.at(0), "pinned host memory");
  model.commit(*staged);
  staged.reset();

  device->refuses_allocations = false;
  device->counts.reset();
  staged = model.prepare({deltas.emplace_back(lora())}, {kAnyBits});
  CHECK(staged->report.warnings.empty());
  model.commit(*staged);
  CHECK(device->counts.spilled == 0);
  check_holds(deltas);
}

TEST_CASE_FIXTURE(OnDevice, "a launch that fails leaves the model usable, and the delta ready to try again") {
  const DeltaPaths deltas = {rows({8}, 1)};
  const auto staged = model.prepare(deltas, {});
  device->calls_until_failure = 0;
  CHECK_FAILS(model.commit(*staged), "the weights are as they were");
  check_holds({});
  model.commit(*staged);
  check_holds(deltas);
}

TEST_CASE("a model on the host and two GPUs is broken once any of them has written") {
  Workbench bench;
  const std::array gpus = {std::make_shared<SimulatedDevice>(), std::make_shared<SimulatedDevice>()};
  const auto open = [&](const Device& where, unsigned threads) {
    return where.is_cpu() ? make_host_space() : make_device_space(gpus.at(static_cast<size_t>(where.index)), threads);
  };
  LoadOptions options;
  options.place = {{"turned", "cuda:0"}, {"all", "cuda:1"}};
  std::multiset<bool> broken;
  for (const auto& gpu : gpus) {
    ResidentState model(bench.archive, options, kOneThread, open);
    const auto staged = model.prepare({bench.wholes(), bench.rows({8}, 1)}, {});
    gpu->calls_until_failure = 0;
    const bool is_broken = error_of([&] { model.commit(*staged); }).find("halfway") != std::string::npos;
    broken.insert(is_broken);
    CHECK_FAILS(model.stats(), is_broken ? "load it again" : "no error");
    CHECK_FAILS(check_resident(model.weights, bench.archive, {}, {}), is_broken ? "differ" : "no error");
  }
  CHECK(broken == std::multiset<bool>{false, true});
}

TEST_CASE("a failure of any call to the device is an error, and leaks nothing") {
  const TemporaryFolder folder;
  const DeltaChain chain = one_of_each_form(folder);
  const auto device = std::make_shared<SimulatedDevice>();
  int64_t call = 0;
  for (bool struck = true; struck; ++call) {
    device->calls_until_failure = call;
    const std::string message = error_of([&] {
      ResidentState model(chain.archive, {}, kOneThread, always(make_device_space(device, 1)));
      model.commit(*model.prepare(chain.deltas, {}));
      model.stats();
    });
    struck = device->calls_until_failure < 0;
    check_mentions(message, struck ? "an injected failure" : "no error");
    CHECK(device->live_objects() == 0);
  }
  CHECK(call > 30);
}

}  // namespace
}  // namespace pt2kit::test
