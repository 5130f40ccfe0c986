#pragma once

#include <atomic>
#include "formats/store/http.h"
#include "formats/store/store.h"

namespace pt2kit {

/// A store whose objects are read by range over HTTP.
class RemoteStore : public Store, public std::enable_shared_from_this<RemoteStore> {
 public:
  /// The bytes that opening an object fetches, and the least that any read should fetch.
  static constexpr uint64_t kPageBytes = 64 << 10;

  RemoteStore(std::string name, std::shared_ptr<Transfers> transfers)
      : Store(std::move(name)), transfers_(std::move(transfers)) {}

  Bytes open(const std::string& key, uint64_t most_bytes) const override;
  std::optional<std::string> read(const std::string& key, uint64_t most_bytes) const override;

 protected:
  /// Completes a request for an object with its URL and credentials, and sends it.
  virtual HttpReply send_for(const std::string& key, HttpRequest request) const = 0;
  /// Examines a reply that is no success. Returns if the reply means that there is no such object, and otherwise fails.
  virtual void check_absent(const std::string& key, const HttpReply& reply) const = 0;
  const Transfers& transfers() const { return *transfers_; }

 private:
  class Object;

  std::shared_ptr<Transfers> transfers_;
};

}  // namespace pt2kit
