#include "lib/resident/turn_gate.h"

#include <memory>
#include "formats/support/fail.h"
#include "formats/support/interrupt.h"

namespace pt2kit {

template <typename IsFree>
void TurnGate::wait_for_turn(std::unique_lock<std::mutex>& lock, const IsFree& is_free) {
  if (waiting_.empty() && is_free()) return;
  Interrupt& interrupt = *thread_interrupt();
  if (interrupt.is_being_asked())
    fail_usage("a signal handler cannot wait for the weights, since the call that it interrupted may have their turn");
  const uint64_t ticket = *waiting_.insert(next_ticket_++).first;
  const auto has_turn = [&] { return (waiting_.empty() || *waiting_.begin() >= ticket) && is_free(); };
  const auto leave_queue = [&] {
    waiting_.erase(ticket);
    changed_.notify_all();
  };
  if (!interrupt.is_set()) changed_.wait(lock, has_turn);
  while (!changed_.wait_for(lock, Interrupt::kInterval, has_turn)) {
    lock.unlock();
    try {
      interrupt.poll();
    } catch (const std::exception&) {
      lock.lock();
      leave_queue();
      throw;
    }
    lock.lock();
  }
  leave_queue();
}

TurnGate::Era TurnGate::lock_shared() {
  std::unique_lock lock(mutex_);
  wait_for_turn(lock, [&] { return !has_writer_; });
  ++readers_;
  return era_;
}

std::optional<TurnGate::Era> TurnGate::try_lock_shared() {
  const std::lock_guard lock(mutex_);
  if (has_writer_ || !waiting_.empty()) return std::nullopt;
  ++readers_;
  return era_;
}

void TurnGate::unlock_shared(Era era) {
  const std::lock_guard lock(mutex_);
  if (era == era_ && --readers_ == 0) changed_.notify_all();
}

void TurnGate::lock() {
  std::unique_lock lock(mutex_);
  wait_for_turn(lock, [&] { return !has_writer_ && readers_ == 0; });
  has_writer_ = true;
}

void TurnGate::unlock() {
  const std::lock_guard lock(mutex_);
  has_writer_ = false;
  changed_.notify_all();
}

// Any member may have been in use at the fork, so the members are made anew and not destroyed.
void TurnGate::forget_other_threads() {
  std::construct_at(&mutex_);
  std::construct_at(&changed_);
  std::construct_at(&waiting_);
  readers_ = 0;
  has_writer_ = false;
  ++era_;
}

}  // namespace pt2kit
