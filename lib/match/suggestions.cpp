#include "lib/match/suggestions.h"

#include <algorithm>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>

#include <set>
#include "formats/checkpoint/lora.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"
#include "lib/logical/scales.h"

namespace pt2kit {
namespace {

using Parts = std::vector<std::string_view>;

/// Replaces one run of dotted parts by another.
struct RenameGuess {
  enum class Where : uint8_t { start, middle, end } where;
  std::string from;  // Both texts keep the dots on the sides that face the rest of the name.
  std::string to;

  auto operator<=>(const RenameGuess&) const = default;

  std::string pattern() const {
    std::string text = where == Where::start ? "^" : "";
    for (const char c : from)
      text +=
          std::string_view(".[]()*+?^$|{}\\").find(c) == std::string_view::npos ? std::string{c} : std::string{'\\', c};
    return where == Where::end ? text + "$" : text;
  }

  /// Only one prefix rule applies to a name, and it applies before every pattern, so only the first rule can be a
  /// prefix rule.
  std::string flag(bool is_first) const {
    return where == Where::start && is_first ? "--rename " + shell_quoted(from + "=" + to)
                                             : "--rename-regex " + shell_quoted(pattern() + "=" + to);
  }
};

std::optional<RenameGuess> guess_between(const Parts& from, const Parts& to) {
  const size_t shortest = std::min(from.size(), to.size());
  size_t tail = 0;
  while (tail < shortest && from[from.size() - 1 - tail] == to[to.size() - 1 - tail]) ++tail;
  size_t head = 0;
  while (head + tail < shortest && from[head] == to[head]) ++head;
  if (head + tail == 0) return std::nullopt;
  // A part that is only inserted needs a neighbour, or the rule would match every dot.
  if (head > 0 && tail > 0 && head + tail == from.size()) --tail;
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

/// How far the words of a rule speak for it.
enum class Likeness : uint8_t { other_words, adds_or_drops, same_meaning };

Likeness likeness_of(const RenameGuess& guess) {
  const auto meanings = [](const std::string& text) {
    const std::map<std::string, std::string> synonyms{
        {"gamma", "weight"}, {"beta", "bias"}, {"query", "qproj"}, {"key", "kproj"}, {"value", "vproj"}};
    std::set<std::string> words;
    for (const std::string_view part : split(text, '.')) {
      std::string word;
      for (const char letter : part) {
        if (letter != '_') word += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
      }
      if (!word.empty()) words.insert(synonyms.contains(word) ? synonyms.at(word) : word);
    }
    return words;
  };
  const std::set<std::string> from = meanings(guess.from);
  const std::set<std::string> to = meanings(guess.to);
  if (from == to) return Likeness::same_meaning;
  return std::ranges::includes(from, to) || std::ranges::includes(to, from) ? Likeness::adds_or_drops
                                                                            : Likeness::other_words;
}

/// Codes are only suggested for codes of the same dtype, since a cast could lose a scale.
std::pair<Shape, DType> kind_of(const NameAndShape& item) {
  return {item.shape, is_narrow(item.dtype) ? item.dtype : DType::float32};
}

/// The names that a rule would pair.
using Pairings = std::map<RenameGuess, std::vector<std::pair<const NameAndShape*, const NameAndShape*>>>;

Pairings possible_rules(const std::vector<NameAndShape>& spare, const std::vector<NameAndShape>& wanted) {
  constexpr size_t kMostPairs = 100'000;
  constexpr size_t kLongestName = 256;
  std::map<std::pair<Shape, DType>, std::vector<std::pair<const NameAndShape*, Parts>>> spare_by_kind;
  for (const NameAndShape& item : spare) {
    if (item.name.size() <= kLongestName) spare_by_kind[kind_of(item)].emplace_back(&item, split(item.name, '.'));
  }
  Pairings rules;
  size_t pairs = 0;
  for (const NameAndShape& item : wanted) {
    // A flag could not express such names.
    if (pairs > kMostPairs || item.name.size() > kLongestName || item.name.find_first_of("=$\\") != std::string::npos)
      continue;
    const Parts parts = split(item.name, '.');
    for (const auto& [candidate, its_parts] : spare_by_kind[kind_of(item)]) {
      if (const auto guess = guess_between(its_parts, parts)) rules[*guess].emplace_back(candidate, &item);
      ++pairs;
    }
  }
  return rules;
}

/// The few rules that pair the most names. A rule is left out if another has as good a claim to any of its names, since
/// a wrong choice among a layer's equal shapes would load without a fault.
std::vector<RenameGuess> best_guesses(const std::vector<NameAndShape>& spare, const std::vector<NameAndShape>& wanted) {
  constexpr size_t kMostTried = 5;
  using Merit = std::pair<size_t, Likeness>;
  const Pairings rules = possible_rules(spare, wanted);
  std::vector<std::pair<Merit, const RenameGuess*>> ranked;
  // The best claim to each name, and how many rules make it.
  std::unordered_map<const NameAndShape*, std::pair<Merit, size_t>> claims;
  for (const auto& [guess, pairs] : rules) {
    const Merit merit = ranked.emplace_back(Merit{pairs.size(), likeness_of(guess)}, &guess).first;
    for (const auto& [from, to] : pairs) {
      for (auto* claim : {&claims[from], &claims[to]})
        *claim = merit == claim->first ? std::pair(merit, claim->second + 1) : std::max(*claim, {merit, 1});
    }
  }
  std::ranges::stable_sort(ranked, std::greater<>(), [](const auto& entry) { return entry.first; });
  std::vector<RenameGuess> guesses;
  for (const auto& [merit, guess] : ranked) {
    const std::pair<Merit, size_t> alone{merit, 1};
    const auto is_undisputed = [&](const auto& pair) {
      return claims[pair.first] == alone && claims[pair.second] == alone;
    };
    if (guesses.size() < kMostTried && std::ranges::all_of(rules.at(*guess), is_undisputed)) guesses.push_back(*guess);
  }
  return guesses;
}

/// Tries rules on the names, one after another, as the flags would be applied.
class RenameSearch {
 public:
  RenameSearch(const NameMatcher& matcher, SourceNames source, std::vector<NameAndShape> wanted)
      : matcher_(matcher), spare_(std::move(source.spare)), wanted_(std::move(wanted)) {
    for (NameAndShape& item : spare_) item.name = matcher.rename(item.name);
    for (const std::string& name : source.settled) settled_.push_back({matcher.rename(name), matcher.knows(name)});
  }

  RenameSuggestion run() {
    constexpr size_t kMostRules = 10;
    while (suggestion_.flags.size() < kMostRules &&
           std::ranges::any_of(best_guesses(spare_, wanted_), [&](const RenameGuess& guess) { return adopt(guess); })) {
    }
    // A part may be left behind, such as the mask of weight_orig, or the norm of weight_v.
    const auto is_left_behind = [&](const NameAndShape& item) {
      return rebuilt_modules_.contains(module_of(item.name));
    };
    return std::ranges::any_of(spare_, is_left_behind) ? RenameSuggestion() : std::move(suggestion_);
  }

 private:
  struct Settled {
    std::string name;
    // A name that matches as written keeps that match, unless a rule makes it another weight's.
    bool matches_as_written;
  };

  static std::string module_of(const std::string& name) {
    const size_t end = name.find(".parametrizations.");
    return end == std::string::npos ? std::string(parent_module(name)) : name.substr(0, end);
  }

  bool breaks_a_match(Renamer& rename) const {
    return std::ranges::any_of(settled_, [&](const Settled& settled) {
      const std::string name = rename(settled.name);
      return name != settled.name && (!settled.matches_as_written || matcher_.knows(name));
    });
  }

  bool adopt(const RenameGuess& guess) {
    constexpr size_t kLeastShare = 50;  // A rule for fewer than one name in so many is a coincidence.
    Renamer rename({}, {{guess.pattern(), guess.to}});
    std::unordered_map<std::string, const NameAndShape*> open;
    for (const NameAndShape& item : wanted_) open.emplace(item.name, &item);
    std::vector<NameAndShape> left;
    std::vector<std::string> covered;
    for (NameAndShape item : spare_) {
      item.name = rename(item.name);
      if (!matcher_.knows(item.name)) {
        left.push_back(std::move(item));
        continue;
      }
      const auto found = open.extract(item.name);
      if (found.empty() || kind_of(*found.mapped()) != kind_of(item)) return false;
      covered.push_back(item.name);
    }
    if (covered.empty() || covered.size() * kLeastShare < std::min(spare_.size(), wanted_.size()) ||
        breaks_a_match(rename))
      return false;
    std::erase_if(wanted_, [&](const NameAndShape& item) { return !open.contains(item.name); });
    spare_ = std::move(left);
    for (Settled& settled : settled_) settled.name = rename(settled.name);
    for (const std::string& name : covered) {
      settled_.push_back({name, false});
      if (guess.where == RenameGuess::Where::end && likeness_of(guess) != Likeness::same_meaning)
        rebuilt_modules_.insert(module_of(name));
    }
    suggestion_.covered.insert(suggestion_.covered.end(), covered.begin(), covered.end());
    suggestion_.flags.push_back(guess.flag(suggestion_.flags.empty() && !matcher_.has_renames()));
    return true;
  }

  const NameMatcher& matcher_;
  std::vector<NameAndShape> spare_;
  std::vector<NameAndShape> wanted_;
  std::vector<Settled> settled_;
  std::set<std::string> rebuilt_modules_;  // The modules in which a rule takes a tensor as another kind of tensor.
  RenameSuggestion suggestion_;
};

}  // namespace

RenameSuggestion suggest_renames(const NameMatcher& matcher, SourceNames source, std::vector<NameAndShape> wanted) {
  if (source.spare.empty() || std::ranges::any_of(source.spare, is_lora_factor, &NameAndShape::name)) return {};
  return RenameSearch(matcher, std::move(source), std::move(wanted)).run();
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
