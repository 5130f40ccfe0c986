// A reader queues two reads of the weights under a lease. The first has run when the lease ends, and the second has
// not.

#include <thread>

#include "tests/support/workbench.h"

namespace pt2kit::test {
namespace {

struct QueuedReader {
  QueuedReader() {
    write_archive(folder / "a.pt2",
                  {{"a", DType::uint8, Layout::row_major({1}), 0}, {"b", DType::uint8, Layout::row_major({1}), 1}},
                  {"o", "o"});
    model = std::make_unique<ResidentState>(folder / "a.pt2", LoadOptions(), kOneThread,
                                            always(make_device_space(device, 1)));
    staged = model->prepare(
        {write_tensors(folder / "d", {{"a", DType::uint8, {1}, "N"}, {"b", DType::uint8, {1}, "N"}})}, {});
  }

  void queue_reads() {
    stream.copy(answer.get(), static_cast<std::byte*>(model->weights.tensors[0].data.get()), 1);
    stream.wait();
    stream.copy(answer.get() + 1, static_cast<std::byte*>(model->weights.tensors[1].data.get()), 1);
    device->counts.reset();
  }

  std::string answer_after_commit() {
    CHECK(device->counts.waits == 0);  // The reader was not held up.
    model->commit(*staged);
    stream.capture.reset();
    stream.wait();
    return {reinterpret_cast<char*>(answer.get()), 2};
  }

  TemporaryFolder folder;
  std::shared_ptr<SimulatedDevice> device = std::make_shared<SimulatedDevice>();
  Allocation answer = device->allocate_pinned(2);
  std::unique_ptr<ResidentState> model;
  std::unique_ptr<StagedDelta> staged;
  SimulatedStream stream{*device};
};

TEST_CASE_FIXTURE(QueuedReader, "work on a stream that no lease covers reads half a delta") {
  queue_reads();
  CHECK(answer_after_commit() == "oN");
}

TEST_CASE_FIXTURE(QueuedReader, "work on a covered stream reads the old weights, whenever it runs") {
  auto watch = model->watch(&stream, -1);
  queue_reads();
  SUBCASE("the lease just ends") {}
  SUBCASE("its event cannot be recorded") { device->calls_until_failure = 0; }
  SUBCASE("a capture has begun on the stream") { stream.capture = 1; }
  SUBCASE("later leases come and go") {
    watch.reset();
    for (int i = 0; i < 3; ++i) model->watch(nullptr, -1);
  }
  watch.reset();
  CHECK(answer_after_commit() == "oo");
}

TEST_CASE_FIXTURE(QueuedReader, "weights are freed only after the work that a lease covered") {
  auto watch = model->watch(&stream, -1);
  queue_reads();
  watch.reset();
  staged.reset();
  std::shared_ptr<void> kept;
  SUBCASE("the model goes") {}
  SUBCASE("a tensor outlives the model") { kept = model->weights.tensors[1].data; }
  model.reset();
  kept.reset();
  CHECK(stream.queue->done() == stream.queue->added());
  CHECK(answer.get()[1] == std::byte{'o'});
}

TEST_CASE_FIXTURE(QueuedReader, "a thread's own default stream is covered if its lease ends in another thread") {
  device->per_thread_stream = &stream;
  auto watch = model->watch(&stream, -1);
  queue_reads();
  std::jthread([&] { watch.reset(); }).join();
  CHECK(answer_after_commit() == "oo");
  CHECK(device->counts.waits == 3);  // For the whole device, for the commit, and by the reader.
}

TEST_CASE_FIXTURE(QueuedReader, "a lease inside a capture adds nothing to the graph, and nothing to the pause") {
  stream.capture = 1;
  model->watch(&stream, -1);
  device->counts.reset();
  model->commit(*staged);
  CHECK(device->counts.waits == 1);
}

TEST_CASE_FIXTURE(QueuedReader, "work between two captures is covered") {
  stream.capture = 1;
  auto watch = model->watch(&stream, -1);
  stream.capture.reset();
  queue_reads();
  stream.capture = 2;
  watch.reset();
  CHECK(answer_after_commit() == "oo");
}

TEST_CASE_FIXTURE(QueuedReader, "events are used again once their work has run") {
  for (int i = 0; i < 1000; ++i) {
    const auto watch = model->watch(&stream, -1);
    queue_reads();
  }
  CHECK(device->live_events <= 2);
}

TEST_CASE_FIXTURE(QueuedReader, "a stream of a GPU that holds no weights is refused") {
  const auto other = std::make_shared<SimulatedDevice>();
  SimulatedStream foreign(*other);
  CHECK_FAILS(model->watch(&foreign, -1), "another device's");
  CHECK_FAILS(model->watch(&stream, 3), "not loaded on cuda:3");
  const ResidentModel on_host(folder / "a.pt2");
  CHECK_FAILS(on_host.cover(on_host.lease(), nullptr), "not loaded on a GPU");
  CHECK_FAILS(on_host.cover(ResidentModel(folder / "a.pt2").lease(), nullptr), "not one of this model's");
}

}  // namespace
}  // namespace pt2kit::test
