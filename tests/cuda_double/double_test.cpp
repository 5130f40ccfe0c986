// The public interface over the real CUDA back end, with the double beneath it.

#include <cuda_runtime_api.h>

#include <thread>

#include "tests/cuda_double/machine.h"
#include "tests/support/workbench.h"

namespace pt2kit::test {
namespace {

LoadOptions on(const std::string& device) {
  LoadOptions options;
  options.device = device;
  return options;
}

/// The double keeps device memory on the host.
std::string values_of(const ResidentModel& model, const std::string& name, size_t size) {
  return {static_cast<const char*>(model.tensor(name).data.get()), size};
}

void fail_call(int64_t count, const std::string& function = "") {
  cuda_machine().calls_until_failure = count;
  cuda_machine().failing_function = function;
}

/// In a thread that has made no CUDA call.
template <typename Work>
void in_new_thread(const Work& work) {
  std::jthread([&] { CHECK_FAILS(work(), "no error"); }).join();
}

TEST_SUITE("double") {
  TEST_CASE("whichever call of the runtime fails, the weights are right or the error is clear, and nothing leaks") {
    const TemporaryFolder folder;
    const DeltaChain chain = one_of_each_form(folder);
    apply_delta(chain.archive, chain.deltas, folder / "next.pt2");
    const std::string before = values_in(chain.archive, "w.weight");
    const std::string after = values_in(folder / "next.pt2", "w.weight");
    std::set<std::string> struck;
    std::set<std::string> outcomes;
    for (int64_t call = 0; call == 0 || cuda_machine().calls_until_failure < 0; ++call) {
      fail_call(call);
      std::optional<ResidentModel> model;
      bool is_committed = false;
      const std::string message = error_of([&] {
        ResidentModel& loaded = model.emplace(chain.archive, on("cuda:1"), kOneThread);
        PreparedDelta delta = loaded.prepare(chain.deltas);
        for (int i = 0; i < 2; ++i) static_cast<void>(loaded.cover(loaded.lease(), nullptr));
        loaded.commit(delta);
        is_committed = true;
        loaded.stats();
      });
      INFO("call ", call, ", ", cuda_machine().last_failed_function, ": ", message);
      if (message != "no error") {
        for (const char* words : {"cuda:1: cannot ", "an injected failure"}) check_mentions(message, words);
      }
      const bool is_broken = message.find("halfway") != std::string::npos;
      if (model && is_broken) CHECK_FAILS(model->lease(), "load it again");
      if (model && !is_broken) CHECK(values_of(*model, "w.weight", before.size()) == (is_committed ? after : before));
      outcomes.insert(!model ? "not loaded" : is_broken ? "broken" : is_committed ? "new" : "old");
      model.reset();
      CHECK(cuda_machine().gpus[1]->live_objects() == 0);
      struck.insert(cuda_machine().last_failed_function);
    }
    fail_call(-1);
    CHECK(outcomes.size() == 4);
    for (const char* name : {"cudaMalloc", "cudaFree", "cudaLaunchKernel", "cudaEventRecord", "cudaStreamSynchronize"})
      CHECK_MESSAGE(struck.contains(name), name);
  }

  TEST_CASE("after a commit that failed halfway, leases, tensors and updates are refused") {
    Workbench bench;
    ResidentModel model(bench.archive, on("cuda:0"));
    PreparedDelta delta = model.prepare({bench.rows({1}, 1)});
    fail_call(0, "cudaStreamSynchronize");
    CHECK_FAILS(model.commit(delta), "failed halfway");
    CHECK_FAILS(model.lease(), "load it again");
    CHECK_FAILS(model.tensor("tied.weight"), "load it again");
    CHECK_FAILS(model.tensors(), "load it again");
    CHECK_FAILS(model.version(), "load it again");
    CHECK_FAILS(model.prepare({bench.rows({1}, 1)}), "load it again");
    CHECK_FAILS(model.commit(delta), "load it again");
  }

  TEST_CASE("every kernel is loaded before it is needed") {
    const TemporaryFolder folder;
    const DeltaChain chain = one_of_each_form(folder);
    cuda_machine().loaded_kernels.clear();
    ResidentModel model(chain.archive, on("cuda:0"));
    PreparedDelta delta = model.prepare(chain.deltas);
    model.commit(delta);
    CHECK(cuda_machine().lazy_loads == 0);
  }

  TEST_CASE("a bare cuda is the thread's current device, which stays current, and no other gets a context") {
    Workbench bench;
    cuda_machine().contexts = 0;
    in_new_thread([&] {
      cudaSetDevice(1);
      LoadOptions placed;
      placed.place = {{"turned", "cuda"}};
      for (const LoadOptions& options : {on("cuda"), placed})
        CHECK(ResidentModel(bench.archive, options).tensor("turned").device == "cuda:1");
      materialize(bench.archive, bench.folder / "out.pt2", on("cuda"));
    });
    in_new_thread([&] { ResidentModel(bench.archive, on("cuda:1")).stats(); });
    CHECK(cuda_machine().contexts == 0b10);
    CHECK(archive_at(bench.folder / "out.pt2").models[0].weights[0].meta.device.text() == "cuda:0");
    in_new_thread([&] {
      cudaSetDevice(1);
      const ResidentModel model(bench.archive, on("cuda:0"));
      int current = -1;
      cudaGetDevice(&current);
      CHECK(current == 1);
    });
  }

  TEST_CASE("a reader on one GPU holds back the writes to another, and to the host") {
    Workbench bench;
    LoadOptions options;
    options.place = {{"turned", "cuda:0"}, {"all", "cuda:1"}};
    ResidentModel model(bench.archive, options);
    CHECK_FAILS(model.cover(model.lease(), nullptr), "several GPUs");
    const auto read = [&] { return values_of(model, "turned", 1200) + values_of(model, "tied.weight", 200); };
    const std::string before = read();
    std::string seen;
    PreparedDelta delta = model.prepare({bench.wholes(), bench.rows({0}, 1)});
    {
      const Lease lease = model.cover(model.lease(), nullptr, 1);
      cuda_machine().gpus[1]->stream_of(nullptr).queue->add([&] { seen = read(); });
    }
    model.commit(delta);
    CHECK(bool(seen == before));
    CHECK(bool(read() != before));
  }
}

}  // namespace
}  // namespace pt2kit::test
