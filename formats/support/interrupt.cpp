#include "formats/support/interrupt.h"

#include "formats/support/fail.h"
#include "formats/support/per_thread.h"

namespace pt2kit {

void Interrupt::poll() {
  if (std::this_thread::get_id() != owner_ || question_ == nullptr || is_being_asked_) return;
  if (std::chrono::steady_clock::now() < last_asked_ + kInterval) return;
  is_being_asked_ = true;
  const bool stops = question_() != 0;
  is_being_asked_ = false;
  last_asked_ = std::chrono::steady_clock::now();
  if (stops) fail_cancelled("interrupted; nothing was changed");
}

Interrupt* thread_interrupt() { return &per_thread<Interrupt>(); }

}  // namespace pt2kit
