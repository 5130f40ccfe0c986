#include "lib/resident/turn_gate.h"

#include <atomic>
#include <thread>
#include "formats/support/interrupt.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

bool can_read(TurnGate& gate) {
  const auto era = gate.try_lock_shared();
  if (era) gate.unlock_shared(*era);
  return era.has_value();
}

TEST_CASE("a waiting writer goes after the present readers and before later ones") {
  TurnGate gate;
  std::atomic<bool> has_written = false;
  const TurnGate::Era era = gate.lock_shared();
  const std::jthread writer([&] {
    const std::lock_guard lock(gate);
    has_written = true;
  });
  while (can_read(gate)) std::this_thread::yield();
  const std::jthread reader([&] {
    const TurnGate::Reader later(gate);
    CHECK(has_written.load());
  });
  CHECK_FALSE(has_written.load());
  gate.unlock_shared(era);
}

TEST_CASE("a writer that is interrupted leaves the queue") {
  TurnGate gate;
  const TurnGate::Reader reader(gate);
  thread_interrupt()->set([] { return 1; });
  CHECK_FAILS_AS(gate.lock(), cancelled, "");
  thread_interrupt()->set(nullptr);
  CHECK(can_read(gate));
}

TEST_CASE("a reader from before a fork does not count after it") {
  TurnGate gate;
  const TurnGate::Era before = gate.lock_shared();
  gate.forget_other_threads();
  const TurnGate::Reader after(gate);
  gate.unlock_shared(before);
  thread_interrupt()->set([] { return 1; });
  CHECK_FAILS_AS(gate.lock(), cancelled, "");
  thread_interrupt()->set(nullptr);
}

}  // namespace
}  // namespace pt2kit::test
