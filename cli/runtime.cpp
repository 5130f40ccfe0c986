#include "cli/runtime.h"

#include <unistd.h>
#include <cstdlib>

#include "pt2kit/benchmark.h"

namespace pt2 {

void restart_with_runtime(char** arguments) {
  const std::string runtime = pt2kit::runtime_to_preload();
  const char* given = secure_getenv("LD_PRELOAD");
  const std::string preloaded = given != nullptr ? given : "";
  if (runtime.empty() || preloaded.find(runtime) != std::string::npos) return;
  const std::string wanted = preloaded.empty() ? runtime : preloaded + ":" + runtime;
  setenv("LD_PRELOAD", wanted.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): there is one thread so far.
  execv(std::filesystem::read_symlink("/proc/self/exe").c_str(), arguments);
}

}  // namespace pt2
