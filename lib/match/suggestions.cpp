#include "lib/match/suggestions.h"

#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>

#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

using Parts = std::vector<std::string_view>;

/// Replaces one run of dotted parts by another.
struct RenameGuess {
  enum class Where : uint8_t { start, middle, end } where;
  std::string from;  // With the dots on the sides that face the rest of the name.
  std::string to;

  auto operator<=>(const RenameGuess&) const = default;

  std::optional<std::string> apply(std::string name) const {
    const size_t at = where == Where::start ? 0 : where == Where::middle ? name.find(from) : name.size() - from.size();
    if (at > name.size() || name.compare(at, from.size(), from) != 0) return std::nullopt;
    return name.replace(at, from.size(), to);
  }

  std::string flag() const {
    if (where == Where::start) return "--rename " + shell_quoted(from + "=" + to);
    std::string pattern;
    for (const char c : from)
      pattern +=
          std::string_view(".[]()*+?^$|{}\\").find(c) == std::string_view::npos ? std::string{c} : std::string{'\\', c};
    return "--rename-regex " + shell_quoted(pattern + (where == Where::end ? "$=" : "=") + to);
  }
};

std::optional<RenameGuess> guess_between(const Parts& from, const Parts& to) {
  const size_t shortest = std::min(from.size(), to.size());
  size_t tail = 0;
  while (tail < shortest && from[from.size() - 1 - tail] == to[to.size() - 1 - tail]) ++tail;
  size_t head = 0;
  while (head + tail < shortest && from[head] == to[head]) ++head;
  if (head + tail == 0) return std::nullopt;
  const auto differing = [&](const Parts& parts) { return std::span(parts).subspan(head, parts.size() - head - tail); };
  const auto text = [&](const Parts& parts) {
    std::string out = head > 0 && tail > 0 ? "." : "";
    for (const std::string_view part : differing(parts))
      out += tail == 0 ? "." + std::string(part) : std::string(part) + ".";
    return out;
  };
  // Renumbering a layer would match names and load the wrong weights.
  const auto numbers = [&](const Parts& parts) {
    Parts found;
    std::ranges::copy_if(differing(parts), std::back_inserter(found),
                         [](std::string_view part) { return parse_integer(part).has_value(); });
    return found;
  };
  const bool is_wrapper = head == 0 && tail == shortest;
  if (!is_wrapper && numbers(from) != numbers(to)) return std::nullopt;
  using Where = RenameGuess::Where;
  return RenameGuess{head == 0 ? Where::start : tail == 0 ? Where::end : Where::middle, text(from), text(to)};
}

/// The number of single-letter edits between two texts, relative to the longer.
double dissimilarity(const std::string& a, const std::string& b) {
  std::vector<size_t> row(b.size() + 1);
  for (size_t j = 0; j < row.size(); ++j) row[j] = j;
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)}));
    }
  }
  return static_cast<double>(row.back()) / static_cast<double>(std::max<size_t>({a.size(), b.size(), 1}));
}

/// Among rules that fill equally many names, such as gamma to weight and gamma to bias, the likelier is the lower.
double unlikeliness(const RenameGuess& guess) {
  if ((guess.from == ".gamma" && guess.to == ".weight") || (guess.from == ".beta" && guess.to == ".bias")) return 0;
  return dissimilarity(guess.from, guess.to);
}

std::optional<RenameGuess> best_guess(const std::vector<NameAndShape>& spare, const std::vector<NameAndShape>& wanted) {
  constexpr size_t kMostPairs = 300'000;
  constexpr size_t kLongestName = 256;
  std::map<Shape, std::vector<Parts>> spare_by_shape;
  for (const NameAndShape& item : spare) {
    if (item.name.size() <= kLongestName) spare_by_shape[item.shape].push_back(split(item.name, '.'));
  }
  std::map<RenameGuess, size_t> votes;
  size_t pairs = 0;
  for (const NameAndShape& item : wanted) {
    if (pairs > kMostPairs || item.name.size() > kLongestName) continue;
    const Parts parts = split(item.name, '.');
    for (const Parts& candidate : spare_by_shape[item.shape]) {
      if (const auto guess = guess_between(candidate, parts)) ++votes[*guess];
      ++pairs;
    }
  }
  const auto best = std::ranges::min_element(votes, [](const auto& a, const auto& b) {
    return a.second != b.second ? a.second > b.second : unlikeliness(a.first) < unlikeliness(b.first);
  });
  return best == votes.end() ? std::nullopt : std::optional(best->first);
}

}  // namespace

RenameSuggestion suggest_renames(std::vector<NameAndShape> spare, std::vector<NameAndShape> wanted) {
  constexpr size_t kMostRules = 10;
  RenameSuggestion suggestion;
  while (suggestion.flags.size() < kMostRules) {
    const auto guess = best_guess(spare, wanted);
    if (!guess) break;
    std::unordered_map<std::string, Shape> open;
    for (const NameAndShape& item : wanted) open.emplace(item.name, item.shape);
    std::vector<NameAndShape> left;
    for (NameAndShape& item : spare) {
      item.name = guess->apply(item.name).value_or(item.name);
      const auto found = open.find(item.name);
      if (found != open.end() && found->second == item.shape) {
        suggestion.covered.push_back(item.name);
        open.erase(found);
      } else {
        left.push_back(std::move(item));
      }
    }
    spare = std::move(left);
    if (std::erase_if(wanted, [&](const NameAndShape& item) { return !open.contains(item.name); }) == 0) break;
    suggestion.flags.push_back(guess->flag());
  }
  return suggestion;
}

void advise_flags(const std::vector<std::string>& flags, Faults& faults) {
  if (flags.empty()) return;
  faults.advise("Going by names and shapes, these flags would help (check them first):");
  faults.advise("  " + join(flags, " "));
}

std::string shell_quoted(const std::string& word) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("._-=:/").find(static_cast<char>(c)) != std::string_view::npos;
  };
  // zsh expands a word that begins with an equals sign.
  if (!word.empty() && word[0] != '=' && std::ranges::all_of(word, is_plain)) return word;
  std::string out = "'";
  for (const char c : word) out += c == '\'' ? std::string("'\\''") : std::string{c};
  return out + "'";
}

}  // namespace pt2kit
