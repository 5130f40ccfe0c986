#include "formats/support/after_fork.h"

#include <pthread.h>
#include <mutex>
#include <new>
#include <set>

namespace pt2kit {
namespace {

struct Repairs {
  std::mutex mutex;  // The mutex is held across a fork, so that the child finds the set whole.
  std::set<const std::function<void()>*> all;
};

Repairs& repairs() {
  // The set is never destroyed, since other threads may fork or end an operation during exit.
  static Repairs* const kept = [] {
    auto* made = new Repairs;
    const auto in_child = [] {
      for (const auto* repair : repairs().all) (*repair)();
      repairs().mutex.unlock();
    };
    if (pthread_atfork([] { repairs().mutex.lock(); }, [] { repairs().mutex.unlock(); }, in_child) != 0)
      throw std::bad_alloc();
    return made;
  }();
  return *kept;
}

}  // namespace

AfterFork::AfterFork(std::function<void()> repair) : repair_(std::move(repair)) {
  const std::lock_guard lock(repairs().mutex);
  repairs().all.insert(&repair_);
}

AfterFork::~AfterFork() {
  const std::lock_guard lock(repairs().mutex);
  repairs().all.erase(&repair_);
}

}  // namespace pt2kit
