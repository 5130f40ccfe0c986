#include "formats/support/shell.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>
#include <array>
#include <csignal>
#include <vector>
#include "formats/support/fail.h"
#include "formats/support/stopwatch.h"

namespace pt2kit {
namespace {

struct Pipe {
  Pipe() {
    if (pipe2(ends.data(), O_CLOEXEC) != 0) fail_errno("run", "a command");
  }
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe() {
    for (const int end : ends) close(end);
  }

  /// Waits a moment for output. False if none came.
  bool read_some(std::string* output) const {
    pollfd watched{ends[0], POLLIN, 0};
    std::array<char, 4096> block{};
    const ssize_t size = poll(&watched, 1, 5) > 0 ? read(ends[0], block.data(), block.size()) : 0;
    if (size > 0 && output != nullptr) output->append(block.data(), static_cast<size_t>(size));
    return size > 0;
  }

  std::array<int, 2> ends{};
};

pid_t start_shell(const ShellCommand& command, int output) {
  std::vector<std::string> words{"sh", "-c", command.text};
  std::vector<std::string> variables;
  for (const auto& [name, value] : command.variables) variables.push_back(name + "=" + value);
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string text = *variable;
    if (!command.variables.contains(text.substr(0, text.find('=')))) variables.push_back(text);
  }
  const auto pointers_to = [](std::vector<std::string>& texts) {
    std::vector<char*> pointers;
    for (std::string& text : texts) pointers.push_back(text.data());
    pointers.push_back(nullptr);
    return pointers;
  };
  const std::vector<char*> arguments = pointers_to(words);
  const std::vector<char*> environment = pointers_to(variables);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  if (command.most_seconds) posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t child = 0;
  int failure = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  if (failure == 0)
    failure = posix_spawn(&child, "/bin/sh", &actions, &attributes, arguments.data(), environment.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) fail_errno("run", "/bin/sh", failure);
  return child;
}

/// Asks a command to end, and kills it after a few seconds. The child is reaped last, so its id stays its own.
void end_shell(const ShellCommand& command, pid_t child) {
  constexpr double kSecondsToEnd = 5;
  siginfo_t ended{};
  const auto is_running = [&] {
    return waitid(P_PID, static_cast<id_t>(child), &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && ended.si_pid == 0;
  };
  const pid_t target = command.most_seconds ? -child : child;
  if (is_running()) {
    kill(target, SIGTERM);
    for (const Stopwatch watch; is_running() && watch.seconds() < kSecondsToEnd;) poll(nullptr, 0, 5);
    kill(target, SIGKILL);
  }
  waitpid(child, nullptr, 0);
}

}  // namespace

int run_shell(const ShellCommand& command, const Job& job) {
  const Pipe pipe;
  const pid_t child = start_shell(command, command.output != nullptr ? pipe.ends[1] : command.descriptor);
  int status = 0;
  const Stopwatch watch;
  try {
    for (pid_t ended = 0; ended != child; pipe.read_some(command.output)) {
      job.check_cancelled();
      if (command.most_seconds && watch.seconds() > *command.most_seconds) {
        end_shell(command, child);
        return kTimedOutStatus;
      }
      ended = waitpid(child, &status, WNOHANG);
      if (ended < 0 && errno != EINTR) fail_errno("wait for", "a command");
    }
  } catch (const std::exception&) {
    end_shell(command, child);
    throw;
  }
  while (pipe.read_some(command.output)) job.check_cancelled();
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace pt2kit
