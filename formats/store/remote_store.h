#pragma once

#include <set>
#include "formats/store/http.h"
#include "formats/store/network_settings.h"
#include "formats/store/store.h"

namespace pt2kit {

/// A store whose objects are read by range over HTTP.
class RemoteStore : public Store, public std::enable_shared_from_this<RemoteStore> {
 public:
  /// The bytes that opening an object fetches, and the least that any read should fetch.
  static constexpr uint64_t kPageBytes = 64 << 10;

  /// What is known of a kind of server before it answers.
  struct Traits {
    bool takes_ranges = false;   // Any number of ranges of an object may be asked for at once.
    bool never_changes = false;  // A key always gives the same bytes.
  };

  RemoteStore(std::string name, std::shared_ptr<Transfers> transfers, Traits traits)
      : Store(std::move(name)), transfers_(std::move(transfers)), traits_(traits) {}

  bool is_remote() const override { return true; }
  unsigned calls_at_once() const override { return most_connections(); }
  Bytes open(const std::string& key, uint64_t most_bytes) const override;
  Bytes open_hashed(const std::string& key, uint64_t size) const override;
  std::optional<std::string> read(const std::string& key, uint64_t most_bytes) const override;
  std::optional<uint64_t> size_of(const std::string& key) const override;
  bool has_denied(const std::string& key) const override;
  std::string doubt() const override;

 protected:
  /// Completes a request for an object with its URL and credentials, and sends it.
  virtual HttpReply send_for(const std::string& key, HttpRequest request) const = 0;
  /// Examines a reply that is no success. Returns if the reply may mean that there is no such object, and otherwise
  /// fails. A key that `is_guess` may lie outside all that the user may read.
  virtual void check_absent(const std::string& key, const HttpReply& reply, bool is_guess) const = 0;
  /// Records that a key counts as absent though the server only denied it, with the server's answer.
  void record_denial(const std::string& key, std::string answer, bool is_surely_absent = false) const;
  const Transfers& transfers() const { return *transfers_; }

 private:
  class Object;

  std::shared_ptr<Transfers> transfers_;
  Traits traits_;
  mutable std::mutex denials_mutex_;
  mutable std::set<std::string> denied_keys_;
  mutable std::string last_denial_;
};

}  // namespace pt2kit
