// The C interface's followers: of a resident model, and of weights that the caller updates itself.
#include "formats/io/json.h"
#include "lib/bindings/c_calls.h"
#include "lib/bindings/c_options.h"
#include "lib/bindings/handles.h"
#include "lib/channel/follow_loop.h"
#include "lib/commands/requests.h"

using namespace pt2kit::c_calls;

namespace pt2kit {
namespace {

ErrorKind error_kind_named(std::string_view name) {
  for (auto kind = ErrorKind{}; kind <= ErrorKind::broken; kind = ErrorKind(static_cast<int>(kind) + 1)) {
    if (name == name_of(kind)) return kind;
  }
  fail_usage("the function for an update gave the unknown kind of error '{}'", printable(name));
}

/// Weights that a C function brings to each version, as those of a server's workers in other processes are.
class FollowedByCaller final : public Followed {
 public:
  FollowedByCaller(pt2kit_update update, void* context, Provenance present)
      : update_(update), context_(context), present_(std::move(present)) {}

  std::string destination() const override { return {}; }
  Provenance present() override { return present_; }
  bool holds(const std::string& entry_id) const override { return has_pulled_ && entry_id == present_.channel_entry; }

  PullReport pull(const Goal& goal) override {
    const std::string entry_id = goal.channel->entry_id_of(goal.entry);
    goal.channel->check_not_behind(present_.channel_entry);
    const Json answer = ask({{"entry", goal.entry.number}, {"entry_id", entry_id}, {"version", goal.entry.version}});
    if (answer.contains("error")) {
      const Json& error = answer.at("error");
      throw Error(error_kind_named(to_text(error.at("kind"))), to_text(error.at("message")));
    }
    PullReport report{.version = goal.entry.version,
                      .previous_version = present_.version,
                      .way = entry_id == present_.channel_entry ? "none" : "deltas"};
    if (answer.contains("status")) details_ = answer.at("status");
    present_.version = goal.entry.version;
    present_.channel_entry = entry_id;
    has_pulled_ = true;
    return report;
  }

  bool is_served(const std::string& /*entry_id*/) const override { return true; }
  void record_served(const std::string& /*entry_id*/) override {}
  bool outlives_refusals() const override { return true; }
  Json status_details() const override { return details_; }

 private:
  Json ask(const Json& goal) const {
    const char* text = update_(context_, dump_json(goal).c_str());
    if (text == nullptr) fail_broken("the function for an update gave no answer");
    Json answer = parse_json(text, "the answer of the function for an update");
    if (!answer.is_object() || !answer.value("status", Json::object()).is_object())
      fail_usage("the function for an update must answer with a JSON object");
    return answer;
  }

  pt2kit_update update_;
  void* context_;
  Provenance present_;
  bool has_pulled_ = false;
  Json details_ = Json::object();
};

/// Runs `follow(send)` until it is cancelled, which is how a follower ends well.
template <typename Follow>
int until_cancelled(pt2kit_follow_event on_event, void* context, const Follow& follow) {
  const auto send = [=](std::string_view event, Json body) {
    return on_event == nullptr ? 0 : on_event(context, event_text(event, std::move(body)).c_str());
  };
  const auto work = [&] {
    try {
      follow(send);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::cancelled) throw;
    }
    return 0;
  };
  return or_failure(work, -1);
}

}  // namespace
}  // namespace pt2kit

int pt2kit_follow(pt2kit_model* model, const char* channel, const pt2kit_option* options, size_t option_count,
                  pt2kit_follow_event on_event, void* context) {
  return pt2kit::until_cancelled(on_event, context, [&](const auto& send) {
    pt2kit::FollowOptions following;
    pt2kit::DeltaOptions rules;
    pt2kit::read_options({options, option_count}, [&](pt2kit::OptionSet& set) {
      set.following(following);
      set.delta(rules);
    });
    pt2kit::report_events(following, {}, send);
    following.on_update = [&](const pt2kit::PullReport& report) {
      if (send("updated", pt2kit::json_pull(report, {})) != 0)
        pt2kit::fail_io("the function for an update failed for version {}", pt2kit::printable(report.version));
    };
    not_null(model)->resident.follow(not_null(channel), following, rules);
  });
}

int pt2kit_follow_with(pt2kit_update update, const char* channel, const pt2kit_option* options, size_t option_count,
                       pt2kit_follow_event on_event, void* context) {
  return pt2kit::until_cancelled(on_event, context, [&](const auto& send) {
    pt2kit::FollowOptions following;
    pt2kit::Provenance present;
    std::string version;
    pt2kit::read_options({options, option_count}, [&](pt2kit::OptionSet& set) {
      set.following(following);
      set.text("--version", "", version, "");
      set.text("--entry-id", "", present.channel_entry, "");
    });
    if (!following.exec.empty()) pt2kit::fail_usage("there is no option 'exec' here");
    if (!version.empty()) present.version = version;
    pt2kit::report_events(following, {}, send);
    pt2kit::FollowedByCaller followed(not_null(update), context, std::move(present));
    const pt2kit::Path path = not_null(channel);
    const pt2kit::Execution execution;
    pt2kit::FollowLoop(path, followed, following, true, execution).follow();
  });
}
