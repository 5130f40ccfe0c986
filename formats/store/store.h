#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>
#include "formats/io/output_file.h"
#include "formats/store/transfers.h"
#include "formats/support/clock.h"
#include "pt2kit/error.h"

namespace pt2kit {

/// Objects under keys, in a folder or behind a URL. Any number of threads may use a store. A read-only store refuses
/// the calls that write.
class Store {
 public:
  struct Item {
    std::string name;  // The name of a folder ends in a slash.
    uint64_t size = 0;
  };

  explicit Store(std::string name) : name_(std::move(name)) {}
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  virtual ~Store() = default;

  /// The name of a key in messages, or with no key the name of the store. The name holds no secret.
  std::string name_of(std::string_view key = {}) const;

  /// Whether each call is a request over the network.
  virtual bool is_remote() const { return false; }
  /// The calls that are worth running at once.
  virtual unsigned calls_at_once() const { return 8; }

  /// Opens an object whose name may be a guess, or returns null if there is none. Every read gives the object as it was
  /// when it was opened, or fails. A server with no ranges may send at most `most_bytes`.
  virtual Bytes open(const std::string& key, uint64_t most_bytes) const = 0;
  /// Opens an object that never changes, and whose bytes the caller checks against hashes. Either this or a read fails
  /// as damaged if the object is missing or has another size.
  virtual Bytes open_hashed(const std::string& key, uint64_t size) const;
  /// Reads a small object, and asks any cache for a fresh copy.
  virtual std::optional<std::string> read(const std::string& key, uint64_t most_bytes) const = 0;
  /// The size of an object, or nothing if there is none.
  virtual std::optional<uint64_t> size_of(const std::string& key) const;
  /// Fails as damaged unless an object was found with the size that it should have.
  void check_size(const std::string& key, std::optional<uint64_t> found, uint64_t size) const;
  /// The items directly in a folder, or nothing if the store has no listings.
  virtual std::optional<std::vector<Item>> list(const std::string& folder) const = 0;
  /// Whether the store has denied a key, which it also does if the key is absent.
  virtual bool has_denied(const std::string& /*key*/) const { return false; }
  /// A text for the end of a message, which says why an object that seemed absent may exist after all. It is usually
  /// "".
  virtual std::string doubt() const { return {}; }

  virtual void check_writable() const { fail_read_only(); }

  // The next five methods write new objects. Only one thread may call them.
  /// Returns a file to fill.
  virtual std::unique_ptr<OutputFile> begin(const std::string& /*key*/) { fail_read_only(); }
  /// Makes that file the object, whole or not at all. A remote store goes on with that in the background.
  virtual void finish(const std::string& /*key*/, OutputFile& /*file*/) { fail_read_only(); }
  /// Like `finish`, for bytes that are ready. Only a remote store takes them.
  virtual void upload(const std::string& /*key*/, const Bytes& /*content*/) { fail_read_only(); }
  /// Returns once every finished object is stored, or fails.
  virtual void wait_for_objects() {}
  /// Stops what goes on in the background, and tries once to remove some objects, even if the work is cancelled.
  virtual void abandon(const std::vector<std::string>& /*keys*/) noexcept {}

  /// Writes a small object, which need not survive a power cut.
  virtual void put(const std::string& /*key*/, std::string_view /*content*/) { fail_read_only(); }
  virtual void put_durably(const std::string& key, std::string_view content) { put(key, content); }
  /// Writes a small object unless the key is taken. Returns true if the key now holds `content`, and false if it holds
  /// something else. After a failure the object may exist, or may still arrive.
  virtual bool create(const std::string& /*key*/, std::string_view /*content*/) { fail_read_only(); }
  /// Fails unless the store refuses to create `key` again, which holds `content`.
  virtual void check_creates_once(const std::string& /*key*/, std::string_view /*content*/) {}
  /// Removes an object. Returns false if the store keeps its bytes all the same, as a versioned bucket does.
  virtual bool remove(const std::string& /*key*/) { fail_read_only(); }
  /// Removes what writers began in a folder before some time, and never finished.
  virtual void discard_unfinished(const std::string& /*folder*/, Time /*before*/) { fail_read_only(); }

 private:
  [[noreturn]] void fail_read_only() const;

  std::string name_;
};

/// Joins two parts as "a/b". If one part is empty, the result is the other.
std::string key_below(std::string_view folder, std::string_view name);

/// An object or a folder of a store.
struct StoreAddress {
  std::shared_ptr<Store> store;
  std::string key;

  std::string name() const { return store->name_of(key); }
};

/// Whether a text begins as a URL of any scheme.
bool is_url(std::string_view location);

/// The address of a local path or a URL.
StoreAddress find_address(const std::string& location, const std::shared_ptr<Transfers>& transfers);

// Each of the next functions takes the whole location.
StoreAddress address_in_folder(const Path& folder);
StoreAddress address_on_web(const std::string& url, const std::shared_ptr<Transfers>& transfers);
StoreAddress address_in_s3(const std::string& url, const std::shared_ptr<Transfers>& transfers);
StoreAddress address_on_hub(const std::string& url, const std::shared_ptr<Transfers>& transfers);

}  // namespace pt2kit
