#pragma once

#include <future>
#include "formats/store/s3_client.h"

namespace pt2kit {

/// Uploads new objects in the background, so that their writer can hash them and make the next. One thread calls it.
class S3Uploads {
 public:
  /// The client must outlive the uploads.
  explicit S3Uploads(const S3Client& client) : client_(client) {}
  S3Uploads(const S3Uploads&) = delete;
  S3Uploads& operator=(const S3Uploads&) = delete;
  ~S3Uploads() { stop(); }

  /// Begins an upload, once there is room for it. `waiter` can cancel the wait.
  void add(const std::string& key, Bytes content, const Transfers& waiter);
  /// Returns once all objects are stored, or fails as the first of them did.
  void wait_for_all(const Transfers& waiter);
  /// Ends the uploads that still run, and has the store drop their parts.
  void stop() noexcept;

 private:
  struct Upload {
    std::future<void> result;
    bool is_in_parts;
  };

  void wait_for_first(const Transfers& waiter);

  const S3Client& client_;
  std::atomic<bool> is_stopping_ = false;
  Job job_{{.threads = 1, .cancel = &is_stopping_}};
  Transfers transfers_{job_};
  std::deque<Upload> running_;
};

/// Sends a DELETE once, for a few seconds at most, even if the operation is cancelled. A prune mends a failure.
void try_to_delete(const S3Client& client, const std::string& key, const S3Client::Query& query) noexcept;

}  // namespace pt2kit
