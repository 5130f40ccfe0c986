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
  if (reply.status != 206) return {0, reply.body->size()};
  const uint64_t size = reply.body->size() + reply.bytes_into;
  const std::string header = reply.header("content-range");
  const size_t dash = header.find('-');
  const size_t slash = header.find('/');
  if (header.starts_with("bytes ") && dash < slash && slash != std::string::npos) {
    const int64_t first = parse_integer(header.substr(6, dash - 6)).value_or(-1);
    const int64_t last = parse_integer(header.substr(dash + 1, slash - dash - 1)).value_or(-1);
    const int64_t total = parse_integer(header.substr(slash + 1)).value_or(-1);
    if (0 <= first && first <= last && last < total && std::cmp_equal(last - first + 1, size))
      return {static_cast<uint64_t>(first), static_cast<uint64_t>(total)};
  }
  fail_io("the server of {} sent {} bytes as the range '{}'", reply.body->name(), size, printable(header));
}

/// The header that differs between any two versions of an object, or "" if the reply has none. RFC 9110 calls that a
/// strong validator.
std::string validator_in(const HttpReply& reply) {
  if (reply.headers.contains("etag") && !reply.header("etag").starts_with("W/")) return "etag";
  const std::optional<int64_t> modified = reply.date_in("last-modified");
  return modified && reply.date_in("date") > modified ? "last-modified" : "";
}

}  // namespace

class RemoteStore::Object final : public ByteSource {
 public:
  /// What keeps two versions of the object from being mixed.
  enum class Guard : uint8_t { hashes, never_changes, validator, rereading };

  Object(std::shared_ptr<const RemoteStore> store, std::string key, uint64_t size)
      : ByteSource(store->name_of(key), size),
        store_(std::move(store)),
        key_(std::move(key)),
        takes_ranges_(store_->traits_.takes_ranges) {}

  void begin_with(const HttpReply& first) {
    start_ = first.body;
    pieces_.emplace_back(0, start_);
    validator_ = validator_in(first);
    version_ = first.header(validator_);
    guard_ = store_->traits_.never_changes ? Guard::never_changes
             : validator_.empty()          ? Guard::rereading
                                           : Guard::validator;
  }

 private:
  // Until the server has sent a range, each request might bring the whole object, so one thread asks at a time.
  void read_within(uint64_t offset, ByteSpan out) const override {
    constexpr uint64_t kLargestRange = uint64_t{8} << 20;
    while (!out.empty()) {
      std::unique_lock turn(turn_mutex_);
      const Bytes start = start_;
      const bool is_held = start && offset < start->size();
      if (is_held || takes_ranges_) turn.unlock();
      const ByteSpan part = out.first(std::min(out.size(), is_held ? start->size() - offset : kLargestRange));
      if (is_held) start->read(offset, part);
      const uint64_t size = is_held ? part.size() : fetch(offset, part, turn);
      offset += size;
      out = out.subspan(size);
    }
  }

  void check_is_same(const HttpReply& reply) const {
    const bool is_absent = !reply.is_success() && reply.status != 416;
    if (is_absent) store_->check_absent(key_, reply, false);
    const uint64_t total = reply.is_success() ? sent_range(reply).total : 0;
    if (guard_ == Guard::hashes)
      return store_->check_size(key_, is_absent ? std::nullopt : std::optional(total), size());
    if (!reply.is_success())
      fail_conflict("{} was removed or cut short while it was being read{}", name(), store_->doubt());
    if (total != size() || (guard_ == Guard::validator && reply.header(validator_) != version_)) fail_changed();
  }

  [[noreturn]] void fail_changed() const { fail_conflict("{} changed while it was being read", name()); }

  /// Fetches a range from a server that gives no ETag or date, and then reads the earlier ranges again to show that the
  /// file has not changed. That is affordable for the few ranges of a file's description. Anything more comes whole, in
  /// one request.
  uint64_t fetch_and_reread(uint64_t offset, ByteSpan out) const {
    constexpr size_t kMostRanges = 12;
    const bool is_small = out.size() <= 2 * kPageBytes && pieces_.size() < kMostRanges;
    const Bytes piece = fetch_bytes(offset, is_small ? out.size() : 0);
    const bool is_whole = piece->size() == size();
    for (const auto& [at, earlier] : pieces_) {
      Bytes again = is_whole ? piece : fetch_bytes(at, earlier->size());
      if (again->size() == size()) again = slice(again, at, earlier->size());
      if (!same_bytes(again, earlier)) fail_changed();
    }
    if (is_whole) {
      start_ = piece;
      return 0;
    }
    pieces_.emplace_back(offset, piece);
    const uint64_t count = std::min<uint64_t>(out.size(), piece->size());
    piece->read(0, out.first(count));
    return count;
  }

  /// Returns bytes from `offset` on, or the whole object. A count of 0 asks for the whole object.
  Bytes fetch_bytes(uint64_t offset, uint64_t count) const {
    const std::string range = count == 0 ? "" : fmt::format("{}-{}", offset, offset + count - 1);
    const HttpReply reply = store_->send_for(key_, {.name = name(), .range = range, .most_bytes = size()});
    check_is_same(reply);
    if (reply.body->size() != size() && (count == 0 || sent_range(reply).first != offset)) fail_other_range();
    return reply.body;
  }

  [[noreturn]] void fail_other_range() const {
    fail_io("the server of {} sent another range than it was asked for", name());
  }

  /// Returns the bytes that it has filled. A server may send less than is asked for, or all of the object.
  uint64_t fetch(uint64_t offset, ByteSpan out, std::unique_lock<std::mutex>& turn) const {
    if (guard_ == Guard::rereading) return fetch_and_reread(offset, out);
    const std::string range = fmt::format("{}-{}", offset, offset + out.size() - 1);
    const HttpReply reply = store_->send_for(key_, {.name = name(), .range = range, .into = out, .most_bytes = size()});
    check_is_same(reply);
    if (!turn.owns_lock()) turn.lock();
    takes_ranges_ |= reply.status == 206;
    if (reply.body->size() == size()) start_ = reply.body;
    turn.unlock();
    if (reply.bytes_into > 0) return reply.bytes_into;
    const uint64_t first = sent_range(reply).first;
    if (first > offset || first + reply.body->size() <= offset) fail_other_range();
    const uint64_t count = std::min<uint64_t>(out.size(), first + reply.body->size() - offset);
    reply.body->read(offset - first, out.first(count));
    return count;
  }

  std::shared_ptr<const RemoteStore> store_;
  std::string key_;
  Guard guard_ = Guard::hashes;
  std::string validator_;
  std::string version_;
  mutable std::mutex turn_mutex_;
  mutable bool takes_ranges_;
  mutable std::vector<std::pair<uint64_t, Bytes>> pieces_;  // The ranges to read again, by offset.
  mutable Bytes start_;  // The first page, or the whole object if the server has sent it.
};

// A URL that is signed for GET does not answer HEAD, and the first page is nearly always wanted.
Bytes RemoteStore::open(const std::string& key, uint64_t most_bytes) const {
  const HttpReply reply =
      send_for(key, {.name = name_of(key), .range = fmt::format("0-{}", kPageBytes - 1), .most_bytes = most_bytes});
  if (reply.status == 416) return memory_bytes(name_of(key), {});
  if (!reply.is_success()) {
    check_absent(key, reply, true);
    return nullptr;
  }
  // The server has answered with a folder's page.
  if (reply.url.substr(0, reply.url.find('?')).ends_with('/')) return nullptr;
  const SentRange sent = sent_range(reply);
  if (sent.first != 0) fail_io("the server of {} sent another range than it was asked for", name_of(key));
  if (sent.total == reply.body->size()) return reply.body;
  const auto object = std::make_shared<Object>(shared_from_this(), key, sent.total);
  object->begin_with(reply);
  return object;
}

Bytes RemoteStore::open_hashed(const std::string& key, uint64_t size) const {
  return std::make_shared<Object>(shared_from_this(), key, size);
}

std::optional<std::string> RemoteStore::read(const std::string& key, uint64_t most_bytes) const {
  const HttpReply reply =
      send_for(key, {.name = name_of(key), .headers = {"Cache-Control: no-cache"}, .most_bytes = most_bytes});
  if (reply.is_success()) return reply.text();
  check_absent(key, reply, false);
  return std::nullopt;
}

std::optional<uint64_t> RemoteStore::size_of(const std::string& key) const {
  const HttpReply reply = send_for(key, {.name = name_of(key), .range = "0-0", .most_bytes = UINT64_MAX});
  if (reply.status == 416) return 0;
  if (reply.is_success()) return sent_range(reply).total;
  check_absent(key, reply, false);
  return std::nullopt;
}

void RemoteStore::record_denial(const std::string& key, std::string answer, bool is_surely_absent) const {
  const std::lock_guard lock(denials_mutex_);
  if (!is_surely_absent) denied_keys_.insert(key);
  last_denial_ = std::move(answer);
}

bool RemoteStore::has_denied(const std::string& key) const {
  const std::lock_guard lock(denials_mutex_);
  return denied_keys_.contains(key);
}

std::string RemoteStore::doubt() const {
  const std::lock_guard lock(denials_mutex_);
  return last_denial_.empty() ? "" : "; it may only be closed to you, since " + last_denial_;
}

}  // namespace pt2kit
