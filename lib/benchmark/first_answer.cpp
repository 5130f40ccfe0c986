#include "lib/benchmark/first_answer.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "formats/store/store.h"
#include "lib/benchmark/page_cache.h"
#include "lib/benchmark/recorder.h"
#include "lib/forward/forward_session.h"

namespace pt2kit {
namespace {

constexpr char kAnswered = '!';

/// Writes `kAnswered` once it has an answer, or else the kind of its error and the message.
[[noreturn]] void answer_and_exit(const Path& archive, const BenchmarkOptions& options, const Execution& execution,
                                  int pipe_end) {
  const auto tell = [&](std::string_view text) { return write(pipe_end, text.data(), text.size()) > 0; };
  try {
    ForwardSession session(archive, setup_of(options), execution);
    session.run();
    tell({&kAnswered, 1});
  } catch (const std::exception& error) {
    const auto kind = static_cast<char>(current_error().kind());
    tell({&kind, 1});
    tell(error.what());
  }
  _exit(0);
}

double time_first_answer(const Path& archive, const BenchmarkOptions& options, const Execution& execution) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_errno("create", "a pipe");
  const File from_child(ends[0], "a pipe");
  std::optional<File> to_parent(std::in_place, ends[1], "a pipe");
  const Stopwatch watch;
  const pid_t child = fork();
  if (child < 0) fail_errno("start", "a process");
  if (child == 0) answer_and_exit(archive, options, execution, ends[1]);
  to_parent.reset();
  double seconds = 0;
  std::string said;
  std::array<char, 4096> block{};
  for (ssize_t size = 0; (size = read(ends[0], block.data(), block.size())) > 0 || (size < 0 && errno == EINTR);) {
    if (said.empty()) seconds = watch.seconds();
    said.append(block.data(), static_cast<size_t>(std::max<ssize_t>(size, 0)));
  }
  waitpid(child, nullptr, 0);
  if (said.empty())
    fail_io("{}: the process that ran it ended with no answer; it crashed or was killed", shown_location(archive));
  if (said[0] != kAnswered) throw Error(static_cast<ErrorKind>(said[0]), said.substr(1));
  return seconds;
}

}  // namespace

Phase time_first_answers(const Path& archive, const BenchmarkOptions& options, const std::vector<Path>& cold_files,
                         const Execution& execution) {
  Phase phase{"first_answer", {}};
  while (phase.seconds.size() < options.repetitions) {
    drop_from_cache(cold_files);
    phase.seconds.push_back(time_first_answer(archive, options, execution));
  }
  return phase;
}

}  // namespace pt2kit
