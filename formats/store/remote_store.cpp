#include "formats/store/remote_store.h"

#include <cstring>
#include <utility>
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

/// The parts of a header such as "Content-Range: bytes 0-99/1000".
struct SentRange {
  uint64_t first = 0;
  uint64_t total = 0;
};

SentRange sent_range(const HttpReply& reply) {
  const std::string header = reply.header("content-range");
  const size_t dash = header.find('-');
  const size_t slash = header.find('/');
  if (header.starts_with("bytes ") && dash < slash && slash != std::string::npos) {
    const int64_t first = parse_integer(header.substr(6, dash - 6)).value_or(-1);
    const int64_t last = parse_integer(header.substr(dash + 1, slash - dash - 1)).value_or(-1);
    const int64_t total = parse_integer(header.substr(slash + 1)).value_or(-1);
    if (0 <= first && first <= last && last < total && std::cmp_equal(last - first + 1, reply.body->size()))
      return {static_cast<uint64_t>(first), static_cast<uint64_t>(total)};
  }
  fail_io("the server of {} sent {} bytes as the range '{}'", reply.body->name(), reply.body->size(),
          printable(header));
}

/// A text that differs between two versions of an object, as far as the server tells.
std::string validator_of(const HttpReply& reply) {
  return reply.headers.contains("etag") ? reply.header("etag") : reply.header("last-modified");
}

}  // namespace

class RemoteStore::Object final : public ByteSource {
 public:
  Object(std::shared_ptr<const RemoteStore> store, std::string key, const HttpReply& first, uint64_t size)
      : ByteSource(store->name_of(key), size),
        store_(std::move(store)),
        key_(std::move(key)),
        start_(first.body),
        validator_(validator_of(first)) {}

 private:
  void read_within(uint64_t offset, ByteSpan out) const override {
    constexpr uint64_t kLargestRange = uint64_t{8} << 20;
    while (!out.empty()) {
      std::unique_lock lock(mutex_);
      const Bytes start = start_;
      lock.unlock();
      const Bytes part = offset < start->size() ? slice(start, offset, start->size() - offset)
                                                : fetch(offset, std::min<uint64_t>(out.size(), kLargestRange));
      const uint64_t size = std::min<uint64_t>(out.size(), part->size());
      part->read(0, out.first(size));
      offset += size;
      out = out.subspan(size);
    }
  }

  /// A server may send less than is asked for, or all of the object.
  Bytes fetch(uint64_t offset, uint64_t count) const {
    const HttpReply reply = store_->send_for(
        key_, {.name = name(), .range = fmt::format("{}-{}", offset, offset + count - 1), .most_bytes = size()});
    if (!reply.is_success() && reply.status != 416) store_->check_absent(key_, reply);
    if (!reply.is_success())
      fail_conflict("{} was removed or cut short while it was being read{}", name(), store_->doubt());
    const SentRange sent = reply.status == 206 ? sent_range(reply) : SentRange{0, reply.body->size()};
    if (sent.total != size() || validator_of(reply) != validator_)
      fail_conflict("{} changed while it was being read", name());
    if (sent.first > offset || sent.first + reply.body->size() <= offset)
      fail_io("the server of {} sent another range than it was asked for", name());
    if (reply.body->size() == size()) {
      const std::lock_guard lock(mutex_);
      start_ = reply.body;
    }
    return slice(reply.body, offset - sent.first, sent.first + reply.body->size() - offset);
  }

  std::shared_ptr<const RemoteStore> store_;
  std::string key_;
  mutable std::mutex mutex_;
  mutable Bytes start_;  // The first page, or the whole object if the server has sent it.
  std::string validator_;
};

// A URL that is signed for GET does not answer HEAD, and the first page is nearly always wanted.
Bytes RemoteStore::open(const std::string& key, uint64_t most_bytes) const {
  const HttpReply reply =
      send_for(key, {.name = name_of(key), .range = fmt::format("0-{}", kPageBytes - 1), .most_bytes = most_bytes});
  if (reply.status == 416) return memory_bytes(name_of(key), {});
  if (!reply.is_success()) {
    check_absent(key, reply);
    return nullptr;
  }
  // The server has answered with a folder's page.
  if (reply.url.substr(0, reply.url.find('?')).ends_with('/')) return nullptr;
  if (reply.status != 206) return reply.body;
  const SentRange sent = sent_range(reply);
  if (sent.first != 0) fail_io("the server of {} sent another range than it was asked for", name_of(key));
  return std::make_shared<Object>(shared_from_this(), key, reply, sent.total);
}

std::optional<std::string> RemoteStore::read(const std::string& key, uint64_t most_bytes) const {
  const HttpReply reply =
      send_for(key, {.name = name_of(key), .headers = {"Cache-Control: no-cache"}, .most_bytes = most_bytes});
  if (reply.is_success()) return reply.text();
  check_absent(key, reply);
  return std::nullopt;
}

}  // namespace pt2kit
