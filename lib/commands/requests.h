#pragma once

#include "lib/commands/request.h"
#include "pt2kit/apply_delta.h"
#include "pt2kit/benchmark.h"
#include "pt2kit/channel.h"
#include "pt2kit/diff.h"
#include "pt2kit/externalize.h"
#include "pt2kit/extract.h"
#include "pt2kit/inspect.h"
#include "pt2kit/make_delta.h"
#include "pt2kit/resident_model.h"
#include "pt2kit/run.h"
#include "pt2kit/verify.h"

namespace pt2kit {

struct InspectRequest final : Request {
  static constexpr const char* kName = "inspect";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path path;
  InspectOptions options;
  bool tensors = false;
  InspectReport report;
};

struct VerifyRequest final : Request {
  static constexpr const char* kName = "verify";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path archive;
  VerifyOptions options;
  VerifyReport report;
};

struct MaterializeRequest final : Request {
  static constexpr const char* kName = "materialize";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path archive;
  std::filesystem::path output;
  LoadOptions options;
  ChangeReport report;
  // The figures of a load, for a run with no output.
  size_t tensor_count = 0;
  std::map<std::string, uint64_t> bytes_by_device;
  double seconds = 0;
  Json shards = Json::array();
};

struct ExternalizeRequest final : Request {
  static constexpr const char* kName = "externalize";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path archive;
  std::filesystem::path output;
  ExternalizeOptions options;
  ChangeReport report;
};

struct ExtractRequest final : Request {
  static constexpr const char* kName = "extract";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path source;
  std::filesystem::path output;
  ExtractOptions options;
  ChangeReport report;
};

struct DiffRequest final : Request {
  static constexpr const char* kName = "diff";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path old_path;
  std::filesystem::path new_path;
  DiffOptions options;
  DiffReport report;
};

struct MakeDeltaRequest final : Request {
  static constexpr const char* kName = "make-delta";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path old_path;
  std::filesystem::path new_path;
  std::filesystem::path output;
  MakeDeltaOptions options;
  MakeDeltaReport report;
};

struct ApplyDeltaRequest final : Request {
  static constexpr const char* kName = "apply-delta";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path archive;
  DeltaPaths deltas;
  std::filesystem::path output;
  DeltaOptions options;
  bool in_place = false;
  bool dry_run = false;
  ChangeReport report;
};

struct BenchmarkRequest final : Request {
  static constexpr const char* kName = "benchmark";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path archive;
  BenchmarkOptions options;
  ForwardOptions forward;
  GateOptions gate;
  std::optional<double> max_regression;
  std::optional<double> atol;
  std::optional<double> rtol;
  bool runs_forward = false;
  bool fail_inconclusive = false;
  BenchmarkReport report;
};

struct RunRequest final : Request {
  static constexpr const char* kName = "run";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path archive;
  RunOptions options;
  std::optional<double> atol;
  std::optional<double> rtol;
  RunReport report;
};

struct PublishRequest final : Request {
  static constexpr const char* kName = "publish";
  void declare(OptionSet& set) override;
  /// The first method declares the options that stay the same from one version to the next, and the second declares the
  /// others.
  void declare_publisher(OptionSet& set);
  void declare_version(OptionSet& set);
  void run(const Execution& execution) override;
  void run_with(Publisher& publisher, const Execution& execution);
  Json json() const override;

  std::filesystem::path channel;
  std::filesystem::path source;
  DeltaPaths deltas;
  std::string reverted;
  NewVersion version;
  PublishOptions options;
  PublishReport report;
};

struct PullRequest final : Request {
  static constexpr const char* kName = "pull";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path channel;
  std::filesystem::path replica;
  bool follows = false;
  FollowOptions options;
  PullReport report;
};

/// Makes a follower give each of its events to `take`, as a name and a JSON body.
void report_events(FollowOptions& options, const std::filesystem::path& replica,
                   const std::function<void(std::string_view, Json)>& take);
Json json_pull(const PullReport& report, const std::filesystem::path& replica);

struct TagRequest final : Request {
  static constexpr const char* kName = "tag";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path channel;
  std::string name;
  bool deletes = false;
  TagOptions options;
  TagReport report;
};

struct StatusRequest final : Request {
  static constexpr const char* kName = "status";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path channel;
  StatusOptions options;
  StatusReport report;
};

struct PruneRequest final : Request {
  static constexpr const char* kName = "prune";
  void declare(OptionSet& set) override;
  void run(const Execution& execution) override;
  Json json() const override;

  std::filesystem::path channel;
  unsigned keep = 0;
  PruneOptions options;
  PruneReport report;
};

/// The table of commands: calls `visit.operator()<Request>()` for each one, in the order of `pt2 --help`.
template <typename Visit>
void for_each_command(const Visit& visit) {
  [&]<typename... Requests>(std::tuple<Requests...>* /*table*/) {
    (visit.template operator()<Requests>(), ...);
  }(static_cast<std::tuple<InspectRequest, VerifyRequest, MaterializeRequest, ExternalizeRequest, ExtractRequest,
                           DiffRequest, MakeDeltaRequest, ApplyDeltaRequest, PublishRequest, TagRequest, PullRequest,
                           StatusRequest, PruneRequest, RunRequest, BenchmarkRequest>*>(nullptr));
}

}  // namespace pt2kit
