#include "lib/bindings/c_options.h"

#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

using OptionTable = std::map<std::string_view, std::function<void(const char*)>>;

std::string required(const char* value) {
  if (value == nullptr) fail_usage("it needs a value");
  return value;
}

std::pair<std::string, std::string> split_at_last(const std::string& text, char separator) {
  const size_t at = text.rfind(separator);
  if (at == std::string::npos) fail_usage("'{}' has no '{}'", text, separator);
  return {text.substr(0, at), text.substr(at + 1)};
}

int64_t whole_number(const std::string& text, int64_t least) {
  const int64_t number = parse_integer(text).value_or(-1);
  if (number < least || number > INT32_MAX) fail_usage("expected a whole number from {}, found '{}'", least, text);
  return number;
}

template <typename Text>
auto sets(Text& field) {
  return [&field](const char* value) { field = required(value); };
}
template <typename Text>
auto appends(std::vector<Text>& field) {
  return [&field](const char* value) { field.emplace_back(required(value)); };
}
auto appends_pair(std::vector<std::pair<std::string, std::string>>& field) {
  return [&field](const char* value) { field.push_back(split_at_last(required(value), '=')); };
}
auto switches(bool& field, bool to = true) {
  return [&field, to](const char* value) {
    if (value != nullptr) fail_usage("it is a switch, and takes no value");
    field = to;
  };
}

void read_options(std::span<const pt2kit_option> options, NameRules& names, OptionTable table) {
  table.insert({{"rename", appends_pair(names.rename)},
                {"rename-regex", appends_pair(names.rename_regex)},
                {"tie", appends_pair(names.ties)},
                {"only", appends(names.only)},
                {"exclude", appends(names.exclude)},
                {"map", sets(names.map)},
                {"key", sets(names.key)}});
  for (const pt2kit_option& option : options) {
    const std::string name = option.name != nullptr ? option.name : "";
    const auto known = table.find(name);
    if (known == table.end()) fail_usage("there is no option '{}' here", name);
    in_context("the option " + name, [&] { known->second(option.value); });
  }
}

}  // namespace

LoadOptions read_load_options(std::span<const pt2kit_option> options, Execution& execution) {
  LoadOptions load;
  const auto shard = [&](const char* value) {
    const auto [rank, count] = split_at_last(required(value), '/');
    load.shard.rank = whole_number(rank, 0);
    load.shard.count = whole_number(count, 1);
  };
  read_options(options, load.names,
               {{"model", sets(load.model)},
                {"weights", appends(load.weights)},
                {"device", sets(load.device)},
                {"place", appends_pair(load.place)},
                {"strict", switches(load.strict)},
                {"saturate", switches(load.saturate)},
                {"no-verify", switches(load.verify, false)},
                {"shard", shard},
                {"shard-tables", appends(load.shard.tables)},
                {"threads", [&](const char* value) {
                   execution.threads = static_cast<unsigned>(whole_number(required(value), 1));
                 }}});
  return load;
}

DeltaOptions read_delta_options(std::span<const pt2kit_option> options) {
  DeltaOptions delta;
  read_options(options, delta.names,
               {{"model", sets(delta.model)},
                {"saturate", switches(delta.saturate)},
                {"allow-nan", switches(delta.allow_nan)},
                {"ignore-unknown", switches(delta.ignore_unknown)}});
  return delta;
}

}  // namespace pt2kit
