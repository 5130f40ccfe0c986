#include "cli/parser.h"

#include <CLI/CLI.hpp>
#include <map>
#include <set>

#include <deque>
#include "cli/output.h"

namespace pt2 {
namespace {

/// Shows each flag as its name and value alone: the help text says the rest.
class PlainFormatter final : public CLI::Formatter {
 public:
  std::string make_option_opts(const CLI::Option* option) const override {
    return option->get_type_name().empty() || !option->nonpositional() ? "" : " " + option->get_type_name();
  }
};

/// The known word that shares the most pairs of neighbouring letters with a mistyped one, if any shares many.
std::string nearest(const std::string& word, const std::vector<std::string>& known) {
  const auto pairs_of = [](std::string text) {
    std::erase_if(text, [](char letter) { return letter == '-' || letter == '_'; });
    std::set<std::pair<char, char>> pairs;
    for (size_t i = 0; i <= text.size(); ++i) pairs.insert(std::minmax({i == 0 ? ' ' : text[i - 1], text[i]}));
    return pairs;
  };
  const auto given = pairs_of(word);
  std::pair<double, std::string> best{0.5, ""};
  for (const std::string& candidate : known) {
    const auto pairs = pairs_of(candidate);
    const auto shared = std::ranges::count_if(pairs, [&](const auto& pair) { return given.contains(pair); });
    best =
        std::max(best, {2 * static_cast<double>(shared) / static_cast<double>(pairs.size() + given.size()), candidate});
  }
  return best.second;
}

/// What to run for a word that is a command of other tools, or "".
std::string_view advice_for(const std::string& word) {
  static const std::map<std::string_view, std::string_view> advice{
      {"log", "'pt2 inspect CHANNEL' lists a channel's versions"},
      {"history", "'pt2 inspect CHANNEL' lists a channel's versions"},
      {"rollback",
       "'pt2 tag CHANNEL TAG VERSION' moves a tag back, and 'pt2 publish CHANNEL --revert VERSION' makes an old "
       "version the newest"},
      {"revert", "'pt2 publish CHANNEL --revert VERSION' makes an old version the newest"},
      {"serve", "the command pt2-serve runs vLLM or SGLang on a channel"},
      {"follow", "'pt2 pull CHANNEL DEST --follow' keeps a replica current"}};
  return advice.contains(word) ? advice.at(word) : "";
}

/// Explains a parse error by the first word that no flag took, since that word causes CLI11's other complaints.
std::string explain(CLI::App& app, const CLI::ParseError& error) {
  const auto chosen = app.get_subcommands();
  const std::vector<std::string> left = app.remaining(true);
  if (left.empty()) return error.what();
  const std::string word = left.front().substr(0, left.front().find('='));
  const bool is_flag = word.starts_with('-');
  if (!is_flag && !chosen.empty()) return fmt::format("one argument too many: '{}'", left.front());
  if (!advice_for(word).empty()) return fmt::format("unknown command '{}'; {}", word, advice_for(word));
  std::vector<std::string> known;
  if (!is_flag) pt2kit::for_each_command([&]<typename Request>() { known.emplace_back(Request::kName); });
  for (const CLI::Option* option : (chosen.empty() ? &app : chosen.front())->get_options()) {
    if (is_flag && option->nonpositional()) known.push_back(option->get_name());
  }
  const std::string guess = nearest(word, known);
  return fmt::format("unknown {} '{}'{}", is_flag ? "flag" : "command", word,
                     guess.empty() || guess == word ? "" : "; did you mean " + guess + "?");
}

}  // namespace

void Flags::describe(const std::string& summary, const std::string& example) {
  app_.description(summary);
  app_.footer(fmt::format("Example:\n  {}\n\nThe manual: man pt2-{}", example, app_.get_name()));
}

// An empty value is refused, because it usually comes from a shell variable that is not set.
std::string Flags::checked_text(const std::string& given) const {
  if (given.empty()) fail_usage("the value is empty");
  if (given.starts_with("--"))
    fail_usage("its value is missing, and {} looks like a flag; write ./{} for a file", given, given);
  return given;
}

void Flags::flag(const std::string& name, bool& value, const std::string& help) { app_.add_flag(name, value, help); }

void Flags::option(const std::string& name, const std::string& value_name, const std::string& help, Times times,
                   Take take) {
  const CLI::callback_t callback = [name, take = std::move(take)](const CLI::results_t& values) {
    try {
      for (const std::string& value : values) take(value);
    } catch (const pt2kit::Error& error) {
      throw CLI::ValidationError(name, error.what());
    }
    return true;
  };
  CLI::Option* option = app_.add_option(name, callback, help)->type_name(value_name);
  option->required(times == Times::required || times == Times::at_least_once);
  if (times != Times::any && times != Times::at_least_once) return;
  option->take_all();
  if (!name.starts_with('-')) option->expected(-1)->allow_extra_args();
}

std::variant<std::unique_ptr<Command>, Status> parse_arguments(int count, char** arguments, Context& context) {
  CLI::App app(PT2KIT_DESCRIPTION ".", "pt2");
  app.formatter(std::make_shared<PlainFormatter>());
  app.get_formatter()->column_width(32);
  app.set_version_flag("--version", "pt2 " PT2KIT_VERSION, "Print the version and exit");
  app.require_subcommand(0, 1);
  std::vector<std::pair<CLI::App*, std::unique_ptr<Command>>> commands;
  std::deque<Flags> all_flags;  // CLI11's options call back into these objects.
  pt2kit::for_each_command(
      [&]<typename Request>() { commands.emplace_back(app.add_subcommand(Request::kName), make_command<Request>()); });
  for (auto& [subcommand, command] : commands) {
    Flags& flags = all_flags.emplace_back(*subcommand);
    command->declare(flags);
    flags.flag("--json", context.json, "Print one JSON document");
    flags.threads(context.execution);
  }
  app.footer(
      "Example:\n  pt2 inspect model.pt2\n\nExit status: 0 done, 1 the answer is no, 2 could not do it. The manual: "
      "man pt2");
  try {
    std::vector<std::string> words(arguments + 1, arguments + count);
    if (!words.empty() && words[0] == "help") words = {words.size() > 1 ? words[1] : "-h", "--help"};
    std::ranges::reverse(words);  // CLI11 takes the words in reverse order.
    app.parse(words);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return Status::done;
  } catch (const CLI::ParseError& error) {
    const auto chosen = app.get_subcommands();
    if (!chosen.empty()) context.command = chosen.front()->get_name();
    context.json = std::find(arguments, arguments + count, std::string_view("--json")) != arguments + count;
    fail_usage("{}\nSee 'pt2 {}--help'.", explain(app, error), chosen.empty() ? "" : context.command + " ");
  }
  for (auto& [subcommand, command] : commands) {
    if (!subcommand->parsed()) continue;
    context.command = subcommand->get_name();
    return std::move(command);
  }
  std::fputs(app.help().c_str(), stderr);
  return Status::failed;
}

}  // namespace pt2
