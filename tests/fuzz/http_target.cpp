#include "tests/fuzz/http_target.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>
#include <array>
#include <thread>

#include "formats/store/store.h"
#include "formats/support/job.h"
#include "tests/fuzz/bundle.h"
#include "tests/fuzz/workspace.h"
#include "tests/support/settings.h"

namespace pt2kit::test {
namespace {

/// Gives one reply on each connection, and none once it has run out.
class ScriptedServer {
 public:
  explicit ScriptedServer(std::string_view bundle) : replies_(entries_of_bundle(bundle)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    require(bind(socket_, generic, size) == 0 && listen(socket_, 8) == 0 && getsockname(socket_, generic, &size) == 0,
            "there is a free port");
    url = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
    thread_ = std::thread([this] { serve(); });
  }
  ScriptedServer(const ScriptedServer&) = delete;
  ScriptedServer& operator=(const ScriptedServer&) = delete;
  ~ScriptedServer() {
    shutdown(socket_, SHUT_RDWR);
    thread_.join();
    close(socket_);
  }

  std::string url;

 private:
  void serve() const {
    std::array<char, 1 << 16> request{};
    for (size_t turn = 0;; ++turn) {
      const int connection = accept(socket_, nullptr, nullptr);
      if (connection < 0) return;
      const ssize_t size = recv(connection, request.data(), request.size(), 0);
      const std::string_view head(request.data(), std::max<ssize_t>(size, 0));
      // A client that is still sending a body would meet the reset, and never read the reply.
      if (head.starts_with("POST") && head.ends_with("\r\n\r\n")) recv(connection, request.data(), request.size(), 0);
      if (size > 0 && turn < replies_.size())
        send(connection, replies_[turn].second.data(), replies_[turn].second.size(), MSG_NOSIGNAL);
      // A reset leaves no port waiting, of which a fuzzer would run out. What was sent is read all the same.
      const linger at_once{.l_onoff = 1, .l_linger = 0};
      setsockopt(connection, SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
      close(connection);
    }
  }

  std::vector<std::pair<std::string, std::string>> replies_;
  int socket_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::thread thread_;
};

}  // namespace

bool fuzz_http(std::string_view input) {
  const ScriptedServer server(input);
  const bool asks_agent = input.starts_with('c');
  const bool takes_role = input.starts_with('r');
  const std::string key = asks_agent || takes_role ? "" : "none";
  // The process keeps credentials by their source, so each input has a source of its own.
  static uint64_t runs = 0;
  const std::string source = fmt::format("{}/{}", server.url, ++runs);
  // The server is also the proxy for every host, so that no redirect can lead away from it.
  const Settings settings({{"http_proxy", server.url},
                           {"https_proxy", server.url},
                           {"no_proxy", ""},
                           {"NO_PROXY", ""},
                           {"HF_ENDPOINT", server.url},
                           {"HF_TOKEN", "none"},
                           {"AWS_ENDPOINT_URL", server.url},
                           {"AWS_ENDPOINT_URL_S3", server.url},
                           {"AWS_ENDPOINT_URL_STS", server.url},
                           {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", ""},
                           {"AWS_CONTAINER_CREDENTIALS_FULL_URI", source},
                           {"AWS_ROLE_ARN", takes_role ? source : ""},
                           {"AWS_WEB_IDENTITY_TOKEN_FILE", takes_role ? saved_as("token", "none") : ""},
                           {"AWS_ACCESS_KEY_ID", key},
                           {"AWS_SECRET_ACCESS_KEY", key},
                           {"AWS_SESSION_TOKEN", ""},
                           {"AWS_PROFILE", ""},
                           {"AWS_CONFIG_FILE", scratch("absent")},
                           {"AWS_SHARED_CREDENTIALS_FILE", scratch("absent")},
                           {"PT2KIT_RETRIES", "0"}});
  return succeeds([&] {
    Job job(kSerial);
    const auto transfers = std::make_shared<Transfers>(job);
    const std::string folder = input.starts_with('w')   ? server.url
                               : input.starts_with('h') ? "hf://a/b"
                                                        : "s3://bucket/a";
    const StoreAddress address = find_address(folder + "/m.safetensors", transfers);
    if (input.starts_with('l')) {
      address.store->list("a");
      address.store->read(address.key, kLargestJobBytes);
    } else if (const Bytes object = address.store->open(address.key, kLargestJobBytes)) {
      object->read_all(kLargestJobBytes);
    }
  });
}

}  // namespace pt2kit::test
