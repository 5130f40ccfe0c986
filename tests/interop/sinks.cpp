// Sends a source to one sink through the C++ API, for test_rules.py. Usage: sinks SINK TARGET SOURCE [LIFT]
// LIFT is "nan", or the name of a check. A failure is printed, and gives status 2.

#include <cstdio>
#include <functional>
#include <map>

#include "pt2kit/apply_delta.h"
#include "pt2kit/channel.h"
#include "pt2kit/make_delta.h"
#include "pt2kit/materialize.h"
#include "pt2kit/resident_model.h"

namespace {

void send(const std::string& sink, const std::string& target, const std::string& source,
          const pt2kit::ValueRules& rules) {
  const auto update_live = [&] {
    pt2kit::ResidentModel model(target);
    pt2kit::PreparedDelta delta = model.prepare({source}, {rules});
    model.commit(delta);
  };
  const auto load_with_source = [&] {
    pt2kit::LoadOptions options{{rules}};
    options.weights = {source};
    const pt2kit::ResidentModel model(target, options);
  };
  const auto materialize = [&] {
    pt2kit::MaterializeOptions options{rules};
    options.weights = {source};
    pt2kit::materialize(target, "out", options);
  };
  const auto pack_like = [&] {
    pt2kit::MakeDeltaOptions options{rules};
    options.like = target;
    pt2kit::make_delta(target, source, "out", options);
  };
  const std::map<std::string, std::function<void()>> sinks{
      {"new file", [&] { pt2kit::apply_delta(target, {source}, "out", {rules}); }},
      {"in place", [&] { pt2kit::apply_delta_in_place(target, {source}, {rules}); }},
      {"dry run", [&] { pt2kit::check_delta(target, {source}, {rules}); }},
      {"published delta", [&] { pt2kit::Publisher("channel", {rules}).publish_delta({source}); }},
      {"live", update_live},
      {"load", load_with_source},
      {"materialize", materialize},
      {"pack", [&] { pt2kit::make_delta(target, source, "out", {rules}); }},
      {"pack like", pack_like},
      {"publish", [&] { pt2kit::Publisher("channel", {rules}).publish(source); }},
      {"live pull", [&] { pt2kit::ResidentModel(target).pull("other", {}, {rules}); }},
      {"first publish", [&] { pt2kit::Publisher("out", {rules}).publish(source); }},
      {"load alone", [&] { const pt2kit::ResidentModel model(source, {{rules}}); }},
  };
  sinks.at(sink)();
}

}  // namespace

int main(int count, char** words) {
  try {
    const std::vector<std::string> given(words + 1, words + count);
    pt2kit::ValueRules rules;
    if (given.size() > 3 && given[3] == "nan") rules.allow_nan = true;
    if (given.size() > 3 && given[3] != "nan") rules.allow = {given[3]};
    send(given.at(0), given.at(1), given.at(2), rules);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
