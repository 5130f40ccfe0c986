#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <set>

namespace pt2kit {

/// A shared mutex that serves all in the order of their arrival. `std::shared_mutex` lets readers starve a writer, and
/// must be released by the thread that took it. A thread's `Interrupt` can end its wait.
class TurnGate {
 public:
  /// Counts the forks that this gate has been through. A reader gives its era back on leaving, since a fork forgets all
  /// readers.
  using Era = uint64_t;

  /// Shares the gate for a scope.
  class Reader {
   public:
    explicit Reader(TurnGate& gate) : gate_(gate), era_(gate.lock_shared()) {}
    Reader(const Reader&) = delete;
    Reader& operator=(const Reader&) = delete;
    ~Reader() { gate_.unlock_shared(era_); }

   private:
    TurnGate& gate_;
    Era era_;
  };

  Era lock_shared();
  /// Shares the gate, or returns nothing if that would mean waiting.
  std::optional<Era> try_lock_shared();
  void unlock_shared(Era era);
  void lock();
  void unlock();
  /// Resets the gate in a forked child, where the threads that held it or waited for it do not exist.
  void forget_other_threads();

 private:
  template <typename IsFree>
  void wait_for_turn(std::unique_lock<std::mutex>& lock, const IsFree& is_free);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<uint64_t> waiting_;  // The tickets of the threads that wait.
  uint64_t next_ticket_ = 0;
  uint64_t readers_ = 0;
  bool has_writer_ = false;
  Era era_ = 0;
};

}  // namespace pt2kit
