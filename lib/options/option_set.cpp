#include "lib/options/option_set.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include <map>
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

template <typename T>
T parse_number(std::string_view text, std::string_view expected) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size() || !(value >= 0))
    fail_usage("expected {}, found '{}'", expected, text);
  return value;
}

/// The rank and the count that torchrun, Open MPI, MPICH and Slurm give their processes.
void shard_from_environment(Shard& shard) {
  for (const auto& [rank, count] :
       {std::pair("RANK", "WORLD_SIZE"), std::pair("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        std::pair("PMI_RANK", "PMI_SIZE"), std::pair("SLURM_PROCID", "SLURM_NTASKS")}) {
    const char* rank_text = secure_getenv(rank);
    const char* count_text = secure_getenv(count);
    if (rank_text == nullptr || count_text == nullptr) continue;
    shard.rank = parse_number<int64_t>(rank_text, fmt::format("a number in {}", rank));
    shard.count = parse_number<int64_t>(count_text, fmt::format("a number in {}", count));
    return;
  }
  fail_usage("auto needs torchrun, mpirun or srun, and none of their variables is set; give RANK/COUNT");
}

}  // namespace

void OptionSet::pairs(const std::string& name, const std::string& value_name, Pairs& values, const std::string& help,
                      const char* separators) {
  option(name, value_name, help, Times::any, [&values, value_name, separators](const std::string& given) {
    const size_t at = given.find_last_of(separators);
    if (at == std::string::npos) fail_usage("expected {}, found '{}'", value_name, given);
    values.emplace_back(given.substr(0, at), given.substr(at + 1));
  });
}

void OptionSet::meta(std::map<std::string, std::string>& meta) {
  option("--meta", "KEY=VALUE", "Record this with it", Times::any, [&meta](const std::string& given) {
    const size_t at = given.find('=');
    if (at == std::string::npos) fail_usage("expected KEY=VALUE, found '{}'", given);
    meta[given.substr(0, at)] = given.substr(at + 1);
  });
}

void OptionSet::following(FollowOptions& options) {
  text("--at", "VERSION", options.at, "This version or tag instead of the newest");
  duration("--interval", options.interval_seconds, "How often --follow looks; by default 1s");
  text("--exec", "COMMAND", options.exec, "Run for each version until it succeeds");
  duration("--exec-timeout", options.exec_timeout_seconds, "End the command after this long");
  text("--status-file", "FILE", options.status_file, "Keep the replica's status in this file");
  text("--report", "NAME", options.report, "Write that status into the channel too");
}

void OptionSet::number(const std::string& name, std::optional<double>& value, const std::string& help) {
  option(name, "X", help, Times::optional, [&value](std::string_view given) {
    value = parse_number<double>(given, "a number that is not negative, such as 0.01 or 1e-5");
  });
}

void OptionSet::percent(const std::string& name, std::optional<double>& value, const std::string& help) {
  option(name, "PERCENT", help, Times::optional, [&value](std::string_view given) {
    if (given.ends_with('%')) given.remove_suffix(1);
    value = parse_number<double>(given, "a number that is not negative");
  });
}

void OptionSet::count(const std::string& name, unsigned& value, unsigned least, const std::string& help, Times times) {
  option(name, "N", help, times, [&value, least](const std::string& given) {
    constexpr unsigned kMost = 1'000'000;
    value = parse_number<unsigned>(given, "a whole number");
    if (value < least || value > kMost) fail_usage("expected {} to {}, found {}", least, kMost, value);
  });
}

void OptionSet::duration(const std::string& name, double& seconds, const std::string& help) {
  option(name, "DURATION", help, Times::optional, [&seconds](const std::string& given) {
    constexpr const char* kExpected = "a duration such as 500ms, 90s, 10m, 1h or 7d";
    const std::map<std::string_view, double> units{{"ms", 0.001}, {"s", 1}, {"m", 60}, {"h", 3600}, {"d", 86400}};
    seconds = 0;
    std::string_view rest = given;
    do {
      const std::string_view number = rest.substr(0, rest.find_first_not_of("0123456789."));
      const std::string_view unit =
          rest.substr(number.size(), rest.find_first_of("0123456789.", number.size()) - number.size());
      if (number.empty() || (!units.contains(unit) && number != given))
        fail_usage("expected {}, found '{}'", kExpected, given);
      seconds += parse_number<double>(number, kExpected) * (unit.empty() ? 1 : units.at(unit));
      rest.remove_prefix(number.size() + unit.size());
    } while (!rest.empty());
  });
}

void OptionSet::model(std::string& name) {
  text("--model", "NAME", name, "One model of an archive that holds several");
}

void OptionSet::selection(std::vector<std::string>& only, std::vector<std::string>& exclude) {
  list("--only", "GLOB", only, "Take only the tensors that match");
  list("--exclude", "GLOB", exclude, "Leave out the tensors that match");
}

void OptionSet::key(std::string& key) {
  text("--key", "KEY", key, "The state dict in a torch.save file that holds several");
}

void OptionSet::name_rules(NameRules& rules) {
  pairs("--rename", "OLD=NEW", rules.rename, "Replace a prefix of source names");
  pairs("--rename-regex", "OLD=NEW", rules.rename_regex, "Replace any part of source names");
  text("--map", "FILE", rules.map, "Rules that rename, stack, concatenate and transpose");
  selection(rules.only, rules.exclude);
  key(rules.key);
}

void OptionSet::ties(NameRules& rules) {
  pairs("--tie", "NAME=OTHER", rules.ties, "Two of the archive's names are one tensor");
}

void OptionSet::allow(std::vector<std::string>& checks) {
  list("--allow", "CHECK", checks, "Lift one check, by the name that its refusal gives");
}

void OptionSet::checks(ValueRules& rules) {
  allow(rules.allow);
  flag("--strict", rules.strict, "Turn warnings into refusals");
}

void OptionSet::values(ValueRules& rules) {
  flag("--saturate", rules.saturate, "Clamp values that overflow, instead of refusing");
  flag("--allow-nan", rules.allow_nan, "Let NaNs and infinities in");
  checks(rules);
}

void OptionSet::recipe(ValueRules& rules) {
  text("--recipe", "NAME", rules.recipe, "Quantize as this library does; see pt2-quantized(7)");
}

void OptionSet::new_version(std::string& version) {
  text("--new-version", "TEXT", version, "The version to record for the result");
}

void OptionSet::shard(Shard& shard) {
  option("--shard", "RANK/COUNT", "Take one rank's rows of the tables; or auto", Times::optional,
         [&shard](std::string_view given) {
           const size_t slash = given.find('/');
           if (given == "auto") {
             shard_from_environment(shard);
           } else if (slash != std::string_view::npos) {
             shard.rank = parse_number<int64_t>(given.substr(0, slash), "a rank");
             shard.count = parse_number<int64_t>(given.substr(slash + 1), "a count");
           }
           if (shard.rank >= shard.count)
             fail_usage("expected auto, or RANK/COUNT with RANK from 0 to COUNT - 1; found '{}'", given);
         });
  list("--shard-tables", "GLOB", shard.tables, "The tables to shard; by default, the embeddings");
}

void OptionSet::load(LoadOptions& options) {
  list("--weights", "SOURCE", options.weights, "A checkpoint or an archive; the later wins");
  text("--device", "DEV", options.device, "cpu, cuda or cuda:N");
  pairs("--place", "KEY=DEV", options.place, "A device for a model, a module or a saved device", "=|");
  list("--zeros", "GLOB", options.zeros, "Fill the placeholders that match with zeros");
  new_version(options.version);
  values(options);
  recipe(options);
  name_rules(options.names);
  ties(options.names);
  model(options.model);
}

void OptionSet::delta(DeltaOptions& options) {
  values(options);
  recipe(options);
  max_change(options.max_change);
  new_version(options.version);
  flag("--ignore-unknown", options.ignore_unknown, "Skip names that the target lacks");
  flag("--reverse", options.reverse, "Take packed deltas from their result to their base");
  text("--save-undo", "FILE", options.save_undo, "Write the packed delta that undoes this run");
  name_rules(options.names);
  ties(options.names);
  model(options.model);
}

void OptionSet::max_change(std::optional<double>& limit) {
  number("--max-change", limit, "Refuse a tensor whose relative L2 change is larger");
}

void OptionSet::html(Path& page) { text("--html", "FILE", page, "Write a page with charts"); }

void OptionSet::forward(LoadOptions& load_options, DeltaOptions& delta_options, ForwardOptions& options) {
  text("--inputs", "FILE", load_options.inputs, "Replace the sample inputs");
  count("--batch-size", options.batch_size, 1, "Tile the inputs along their dynamic first dimension");
  list("--load-library", "FILE", options.libraries, "Load a library of custom operators");
  flag("--ignore-unknown", delta_options.ignore_unknown, "Skip the delta's names that the target lacks");
  load(load_options);
}

void OptionSet::threads(Execution& execution) {
  count("--threads", execution.threads, 1, "Threads to use; by default OMP_NUM_THREADS, or every core");
}

void share_with_delta(const LoadOptions& load, DeltaOptions& delta) {
  delta.names = load.names;
  static_cast<ValueRules&>(delta) = load;
}

uint64_t parse_size(const std::string& text) {
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  std::string unit;
  for (const char letter : text.substr(digits)) {
    if (letter != ' ') unit += static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  }
  const size_t power = unit.empty() ? std::string::npos : std::string_view("KMGT").find(unit[0]);
  const std::string rest = unit.substr(power == std::string::npos ? 0 : 1);
  const bool is_known = rest.empty() || rest == "B" || (rest == "IB" && power != std::string::npos);
  if (digits == 0 || !is_known) fail_usage("expected a size such as 4096, 64MB or 1GiB, found '{}'", text);
  const double scale =
      power == std::string::npos ? 1 : std::pow(rest == "B" ? 1000.0 : 1024.0, static_cast<double>(power + 1));
  const double size = parse_number<double>(text.substr(0, digits), "a size") * scale;
  if (size >= 0x1p63) fail_usage("the size {} is too large", text);
  return static_cast<uint64_t>(size);
}

}  // namespace pt2kit
