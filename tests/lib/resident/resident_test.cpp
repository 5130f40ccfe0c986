#include <malloc.h>

#include <cmath>
#include <thread>

#include "formats/support/machine.h"
#include "lib/resident/check_resident.h"
#include "tests/support/workbench.h"

namespace pt2kit::test {
namespace {

TEST_SUITE("device") {
  TEST_CASE("each form of delta gives the bytes that writing an archive gives, at the same addresses") {
    on_each_device([](const std::shared_ptr<MemorySpace>& space) {
      Workbench bench;
      ResidentState model(bench.archive, {}, {}, always(space));
      CHECK(model.weights.tensors[0].data == model.weights.tensors[1].data);
      const void* address = model.weights.tensors[0].data.get();
      for (int step = 0; step < 4; ++step) {
        const DeltaPaths deltas =
            step == 0   ? DeltaPaths{bench.rows({9, 3}, 1), bench.rows({3, 4000}, 2)}
            : step == 1 ? DeltaPaths{bench.wholes()}
            : step == 2 ? DeltaPaths{bench.packed_step(bench.archive), bench.rows({5}, 3)}
                        : DeltaPaths{write_tensors(bench.folder / "t",
                                                   {{"tied.weight",
                                                     DType::float16,
                                                     {4001, 100},
                                                     finite_values(bench.random, DType::float16, 400'100)}})};
        const auto staged = model.prepare(deltas, {});
        CHECK(bool(live_values(*space, model, "table.weight") == values_in(bench.archive, "table.weight")));
        model.commit(*staged);
        CHECK_FAILS(model.commit(*staged), "committed already");
        apply_delta(bench.archive, deltas, bench.archive);
        for (const ResidentTensor& tensor : model.weights.tensors)
          CHECK(bool(live_values(*space, model, tensor.name) == values_in(bench.archive, tensor.name)));
      }
      CHECK(model.weights.tensors[0].data.get() == address);
      CHECK(model.stats()[2].value().min ==
            inspect(bench.archive, {"", {}, {}, "", true}).models[0].tensors[2].stats.value().min);
    });
  }

  TEST_CASE("a failed prepare changes nothing") {
    on_each_device([](const std::shared_ptr<MemorySpace>& space) {
      Workbench bench;
      ResidentState model(bench.archive, {}, {}, always(space));
      const Path too_large = write_tensors(
          bench.folder / "big", {{"turned", DType::float32, {30, 20}, packed(std::vector<float>(600, 1e9F))}});
      CHECK_FAILS(model.prepare({bench.rows({1}, 1), too_large}, {}), "600 float32 values");
      CHECK_FAILS(model.prepare({bench.rows({1}, NAN)}, {}), "100 NaNs");
      CHECK_FAILS(model.prepare({bench.rows({4001}, 1)}, {}), "out of range");
      check_resident(model.weights, bench.archive, {}, {});
    });
  }

  TEST_CASE("the ranks' shards together are the table, before and after each form of delta") {
    on_each_device([](const std::shared_ptr<MemorySpace>& space) {
      Workbench bench;
      const DeltaPaths deltas = {bench.packed_step(bench.archive), bench.rows({1333, 1334, 2621, 4000}, 5),
                                 bench.lora()};
      apply_delta(bench.archive, deltas, bench.folder / "new.pt2");
      std::string before;
      std::string after;
      for (int64_t rank = 0; rank < 3; ++rank) {
        LoadOptions options;
        options.shard = {rank, 3, {"table.weight"}};
        ResidentState model(bench.archive, options, {}, always(space));
        CHECK(model.weights.tensors[1].first_row == rank * 1334);
        before += live_values(*space, model, "table.weight");
        for (const Path& delta : deltas) model.commit(*model.prepare({delta}, {}));
        after += live_values(*space, model, "tied.weight");
      }
      CHECK(bool(before == values_in(bench.archive, "table.weight")));
      CHECK(bool(after == values_in(bench.folder / "new.pt2", "table.weight")));
    });
  }
}

TEST_CASE("a delta is refused by a later model in the very memory of its own") {
  Workbench bench;
  std::optional<ResidentState> model(std::in_place, bench.archive, LoadOptions(), Execution());
  const auto staged = model.value().prepare({bench.rows({1}, 1)}, {});
  CHECK_FAILS(model.emplace(bench.archive, LoadOptions(), Execution()).commit(*staged), "another model");
}

TEST_CASE("weights are placed by module, and must fit") {
  Workbench bench;
  const auto device = std::make_shared<SimulatedDevice>();
  const auto open = [&](const Device& where, unsigned threads) {
    return where.is_cpu() ? make_host_space() : make_device_space(device, threads);
  };
  LoadOptions options;
  options.device = "cuda";
  options.place = {{"tied.weight", "cpu"}};
  const ResidentState model(bench.archive, options, kOneThread, open);
  CHECK(model.weights.bytes_by_device == std::map<std::string, uint64_t>{{"cpu", 800'200}, {"cuda:0", 1280 + 36}});
  device->capacity = 2 * device->live_bytes(false) + 1000;
  options.place.clear();
  CHECK_FAILS(ResidentState(bench.archive, options, kOneThread, open), "does not fit on cuda:0");
}

TEST_SUITE("threads") {
  TEST_CASE("a reader never sees half a delta, and busy readers cannot starve a commit") {
    const TemporaryFolder folder;
    constexpr int64_t kCount = 400'000;  // Enough for a commit to use several threads.
    write_archive(
        folder / "a.pt2",
        {{"a", DType::int32, Layout::row_major({kCount}), 0}, {"b", DType::int32, Layout::row_major({kCount}), 1}},
        {std::string(kCount * 4, '\0'), std::string(kCount * 4, '\0')});
    ResidentModel model(folder / "a.pt2");
    std::atomic<int> torn = 0;
    std::vector<std::jthread> readers;
    while (readers.size() < 3) {
      readers.emplace_back([&](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          const Lease lease = model.lease();
          const int32_t first = *static_cast<const int32_t*>(model.tensor("a").data.get());
          std::this_thread::sleep_for(std::chrono::microseconds(200));  // So that the leases always overlap.
          torn += static_cast<const int32_t*>(model.tensor("b").data.get())[kCount - 1] != first ? 1 : 0;
        }
      });
    }
    for (int step = 1; step <= 20; ++step) {
      const std::string values(kCount, static_cast<char>(step));
      PreparedDelta delta = model.prepare(
          {write_tensors(folder / "d", {{"a", DType::int8, {kCount}, values}, {"b", DType::int8, {kCount}, values}})});
      model.commit(delta);
    }
    readers.clear();
    CHECK(torn == 0);
    CHECK(*static_cast<const int32_t*>(model.tensor("b").data.get()) == 20);
  }

  TEST_CASE("overlapping views are staged with more threads than there are streams") {
    const TemporaryFolder folder;
    constexpr int64_t kBytes = 5 * Stream::kLargestTile;
    write_archive(folder / "a.pt2",
                  {{"a", DType::uint8, {{2}, {kBytes - 1}}, 0}, {"b", DType::uint8, {{1}, {1}, 5}, 0}},
                  {std::string(kBytes, 'x')});
    LoadOptions options;
    options.verify = false;
    ResidentState model(folder / "a.pt2", options, {5, {}, nullptr},
                        always(make_device_space(std::make_shared<SimulatedDevice>(), 1)));
    model.commit(*model.prepare(
        {write_tensors(folder / "d", {{"a", DType::uint8, {2}, "AZ"}, {"b", DType::uint8, {1}, "b"}})}, {}));
    CHECK(model.weights.target.storages[0].bytes->read_string(0, 7) == "Axxxxbx");
  }

  TEST_CASE("many threads share the streams") {
    Workbench bench;
    ResidentState model(bench.archive, {}, {6, {}, nullptr},
                        always(make_device_space(std::make_shared<SimulatedDevice>(), 1)));
    const DeltaPaths deltas = {bench.packed_step(bench.archive), bench.lora()};
    std::jthread reader([&] { model.stats(); });
    model.commit(*model.prepare(deltas, {}));
    reader.join();
    CHECK_FAILS(check_resident(model.weights, bench.archive, deltas, {}), "no error");
    CHECK_FAILS(check_resident(model.weights, bench.archive, {}, {}), "differ");
  }
}

TEST_CASE("memory is level after 1,000 updates") {
  Workbench bench;
  const DeltaPaths deltas = {bench.rows({8, 2}, 1), bench.wholes()};
  const auto device = std::make_shared<SimulatedDevice>();
  ResidentState on_device(bench.archive, {}, kOneThread, always(make_device_space(device, 1)));
  ResidentState on_host(bench.archive, {}, kOneThread);
  const auto update = [&](int times) {
    for (int i = 0; i < times; ++i) {
      for (ResidentState* model : {&on_device, &on_host}) model->commit(*model->prepare(deltas, {}));
    }
    reset_peak_memory();
    return std::tuple(device->live_bytes(false), mallinfo2().uordblks, peak_memory_bytes());
  };
  [[maybe_unused]] const auto [device_before, heap_before, resident_before] = update(20);
  [[maybe_unused]] const auto [device_after, heap_after, resident_after] = update(1000);
  CHECK(device_after == device_before);
#ifndef __SANITIZE_ADDRESS__  // It holds freed memory back, and finds leaks itself.
  CHECK(heap_after < heap_before + 16'000);
  CHECK(resident_after < resident_before + 2'000'000);
#endif
}

}  // namespace
}  // namespace pt2kit::test
