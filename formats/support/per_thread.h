#pragma once

#include <pthread.h>
#include <memory>
#include <new>

namespace pt2kit {

/// The calling thread's own T, made on first use. A `thread_local` that has a destructor would abort the process if
/// memory ran out just then.
template <typename T>
T& per_thread() {
  static const pthread_key_t kKey = [] {
    pthread_key_t key{};
    if (pthread_key_create(&key, [](void* own) { delete static_cast<T*>(own); }) != 0) throw std::bad_alloc();
    return key;
  }();
  if (void* own = pthread_getspecific(kKey)) return *static_cast<T*>(own);
  auto made = std::make_unique<T>();
  if (pthread_setspecific(kKey, made.get()) != 0) throw std::bad_alloc();
  return *made.release();
}

}  // namespace pt2kit
