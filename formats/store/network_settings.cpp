#include "formats/store/network_settings.h"

#include <cmath>
#include <random>
#include "formats/support/fail.h"
#include "formats/support/machine.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

int64_t whole_setting(const char* name, int64_t usual, int64_t least, int64_t most = 1'000'000) {
  const auto text = environment(name);
  const auto value = text ? parse_integer(*text) : usual;
  if (!value || *value < least || *value > most)
    fail_usage("{} must be a whole number from {} to {}", name, least, most);
  return *value;
}

}  // namespace

unsigned most_connections() {
  return static_cast<unsigned>(whole_setting("PT2KIT_CONNECTIONS", 20, 1, kMostConnections));
}
int64_t most_retries() { return whole_setting("PT2KIT_RETRIES", 6, 0); }
int64_t timeout_seconds() { return whole_setting("PT2KIT_TIMEOUT", 30, 1); }

// The pause is partly random, so that the replicas of a busy store do not all come back at once.
double backoff_seconds(int64_t tries) {
  std::random_device random;
  return std::min(0.2 * std::exp2(tries - 1), 20.0) * std::uniform_real_distribution(0.5, 1.0)(random);
}

}  // namespace pt2kit
