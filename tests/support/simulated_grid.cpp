#include "tests/support/simulated_grid.h"

#include <algorithm>
#include <mutex>
#include <numeric>
#include <random>

namespace pt2kit::test {
namespace {

struct SimulatedBlock {
  uint32_t index;
  uint32_t count;
  std::minstd_rand& random;

  template <typename T>
  using PerThread = std::array<T, kBlockThreads>;

  template <typename Phase>
  void each(const Phase& phase) const {
    // An odd stride reaches every thread once.
    const auto start = static_cast<uint32_t>(random());
    const auto stride = static_cast<uint32_t>(random()) | 1;
    for (uint32_t i = 0; i < kBlockThreads; ++i) phase((start + i * stride) % kBlockThreads);
  }
};

}  // namespace

void run_grid(const Kernel& kernel, uint32_t blocks) {
  static std::mutex one_at_a_time;  // So that a kernel's atomics need not be.
  static std::minstd_rand random(1);
  alignas(kAccessBytes) static std::array<std::byte, 48 << 10> shared;
  const std::lock_guard lock(one_at_a_time);
  std::vector<uint32_t> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  std::visit(
      [&]<typename Body>(const Body& body) {
        using Shared = typename Body::Shared;
        static_assert(sizeof(Shared) <= sizeof(shared));
        for (const uint32_t index : order) {
          std::memset(shared.data(), 0xcd, sizeof(Shared));
          body.run(SimulatedBlock{index, blocks, random}, *reinterpret_cast<Shared*>(shared.data()));
        }
      },
      kernel);
}

}  // namespace pt2kit::test
