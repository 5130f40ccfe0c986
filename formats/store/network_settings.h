#pragma once

#include <cstdint>

namespace pt2kit {

// The environment variables that govern every remote store.

constexpr unsigned kMostConnections = 256;

/// The requests that one operation has in flight at once. They wait more than they work, so this does not follow the
/// cores.
unsigned most_connections();
int64_t most_retries();
int64_t timeout_seconds();

/// How long to wait after a number of failed tries.
double backoff_seconds(int64_t tries);

}  // namespace pt2kit
