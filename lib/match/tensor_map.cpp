#include "lib/match/tensor_map.h"

#include <numeric>

#include "formats/io/json.h"
#include "formats/support/text.h"
#include "formats/tensor/views.h"
#include "lib/match/renamer.h"

namespace pt2kit {
namespace {

constexpr int64_t kMapFormatVersion = 1;

using Captures = std::map<std::string, std::string>;

bool is_variable(std::string_view part) { return part.starts_with('{') && part.ends_with('}'); }

/// In a pattern, a dotted part such as `{layer}` stands for any one part.
std::optional<Captures> capture(const std::string& pattern, const std::string& name) {
  const auto wanted = split(pattern, '.');
  const auto found = split(name, '.');
  if (wanted.size() != found.size()) return std::nullopt;
  Captures captures;
  for (size_t i = 0; i < wanted.size(); ++i) {
    const std::string_view expected =
        is_variable(wanted[i]) ? captures.emplace(wanted[i], found[i]).first->second : wanted[i];
    if (expected != found[i]) return std::nullopt;
  }
  return captures;
}

/// Fills in a pattern, and takes the variables that it uses out of `captures`.
std::string substitute(const std::string& pattern, Captures& captures) {
  const Captures all = captures;
  std::vector<std::string> parts;
  for (const std::string_view view : split(pattern, '.')) {
    const std::string part(view);
    if (is_variable(part) && !all.contains(part))
      fail_invalid("{} in '{}' is not in the pattern that it comes from", part, pattern);
    parts.push_back(is_variable(part) ? all.at(part) : part);
    captures.erase(part);
  }
  return join(parts, ".");
}

size_t axis_of(const Json& dim, size_t rank) {
  const int64_t value = dim.is_null() ? 0 : to_integer(dim);
  if (value >= static_cast<int64_t>(rank) || value < -static_cast<int64_t>(rank))
    refuse("dim {} is out of range for rank {}", value, rank);
  return static_cast<size_t>(value < 0 ? value + static_cast<int64_t>(rank) : value);
}

Tensor concatenate(const std::map<int64_t, NamedTensor>& parts, const Json& dim, bool stack) {
  const size_t axis = axis_of(dim, parts.begin()->second.tensor.shape.size() + (stack ? 1 : 0));
  std::vector<Tensor> tensors;
  for (const auto& [position, part] : parts) {
    if (position != std::ssize(tensors)) refuse("part {} is missing", tensors.size());
    if (!part.unreadable.empty()) refuse("{} is {}", printable(part.name), part.unreadable);
    const bool has_axis = axis <= part.tensor.shape.size();
    tensors.push_back(stack && has_axis ? unsqueezed(part.tensor, axis) : part.tensor);
    if (!can_concatenate(tensors[0], tensors.back(), axis))
      refuse("{} differs from the parts before it in dtype or shape", printable(part.name));
  }
  return concatenated(tensors, axis);
}

void combine(TensorSet& set, const Json& rule, bool stack) {
  const Json patterns = stack ? Json::array({rule.at("stack")}) : rule.at("concat");
  std::map<std::string, std::map<int64_t, NamedTensor>> groups;
  std::vector<NamedTensor> others;
  for (NamedTensor& item : set.tensors) {
    std::optional<Captures> captures;
    int64_t position = 0;
    for (const Json& pattern : to_array(patterns)) {
      captures = capture(to_text(pattern), item.name);
      if (captures) break;
      ++position;
    }
    if (!captures) {
      others.push_back(std::move(item));
      continue;
    }
    const std::string name = substitute(to_text(rule.at("to")), *captures);
    if (captures->size() != (stack ? 1 : 0))
      fail_invalid("'to' must use {} of the pattern", stack ? "all but one variable" : "every variable");
    if (stack) position = parse_integer(captures->begin()->second).value_or(-1);
    if (position < 0 || groups[name].contains(position))
      refuse("{} has no number of its own to be stacked by", printable(item.name));
    groups[name].emplace(position, std::move(item));
  }
  set.tensors = std::move(others);
  for (auto& group : groups) {
    in_context(printable(group.first), [&] {
      if (!stack && group.second.size() != patterns.size())
        refuse("only {} of its {} parts are in the source", group.second.size(), patterns.size());
      NamedTensor& whole = set.tensors.emplace_back(
          NamedTensor{group.first, concatenate(group.second, member_or_null(rule, "dim"), stack)});
      for (const auto& [position, part] : group.second)
        whole.stored_as.insert(whole.stored_as.end(), part.stored_as.begin(), part.stored_as.end());
    });
  }
}

void transpose(TensorSet& set, const Json& rule) {
  const Json dims = rule.contains("dims") ? rule.at("dims") : Json::array({-2, -1});
  for (NamedTensor& item : set.tensors) {
    const size_t rank = item.tensor.shape.size();
    if (capture(to_text(rule.at("transpose")), item.name))
      item.tensor = transposed(item.tensor, axis_of(dims.at(0), rank), axis_of(dims.at(1), rank));
  }
}

/// The named parts of a tensor along the axis of a `split`, which are equal unless the rule gives their sizes.
std::vector<NamedTensor> split_parts(const Tensor& whole, size_t axis, const Json& rule, const Captures& captures) {
  const Json::array_t& names = to_array(rule.at("to"));
  if (names.empty()) fail_invalid("'to' names no part");
  const int64_t length = whole.shape[axis];
  const Shape sizes =
      rule.contains("sizes") ? to_integers(rule.at("sizes")) : Shape(names.size(), length / std::ssize(names));
  if (sizes.size() != names.size() || std::ranges::min(sizes) < 0)
    fail_invalid("'sizes' needs a size from 0 up for each name of 'to'");
  if (std::accumulate(sizes.begin(), sizes.end(), int64_t{0}, checked_add<int64_t>) != length)
    refuse("its {} along dim {} cannot be split into {}", length, axis, shape_text(sizes));
  std::vector<NamedTensor> parts;
  for (int64_t first = 0; const int64_t size : sizes) {
    Captures unused = captures;
    parts.push_back({substitute(to_text(names[parts.size()]), unused), narrowed(whole, axis, {first, size})});
    first += size;
  }
  return parts;
}

/// The named parts of an `unstack`, which are numbered by the one variable that only `to` has.
std::vector<NamedTensor> unstacked_parts(const Tensor& whole, size_t axis, const Json& rule, const Captures& captures) {
  const std::string& pattern = to_text(rule.at("to"));
  std::set<std::string> fresh;
  for (const std::string_view part : split(pattern, '.')) {
    if (is_variable(part) && !captures.contains(std::string(part))) fresh.emplace(part);
  }
  if (fresh.size() != 1) fail_invalid("'to' must have one variable that the pattern lacks");
  check_tensor_count(static_cast<size_t>(whole.shape[axis]));
  std::vector<NamedTensor> parts;
  for (int64_t index = 0; index < whole.shape[axis]; ++index) {
    Captures numbered = captures;
    numbered[*fresh.begin()] = std::to_string(index);
    parts.push_back({substitute(pattern, numbered), selected(whole, axis, index)});
  }
  return parts;
}

void divide(TensorSet& set, const Json& rule, bool unstack) {
  for (NamedTensor& item : std::exchange(set.tensors, {})) {
    const std::optional<Captures> captures = capture(to_text(rule.at(unstack ? "unstack" : "split")), item.name);
    if (!captures) {
      set.tensors.push_back(std::move(item));
      continue;
    }
    in_context(printable(item.name), [&] {
      if (!item.unreadable.empty()) refuse("it is {}", item.unreadable);
      const size_t axis = axis_of(member_or_null(rule, "dim"), item.tensor.shape.size());
      for (NamedTensor& part : (unstack ? unstacked_parts : split_parts)(item.tensor, axis, rule, *captures))
        set.tensors.emplace_back(std::move(part)).stored_as = item.stored_as;
      check_tensor_count(set.tensors.size());
    });
  }
}

/// A digest of the names and of where the values lie, in any order.
size_t digest_of(const TensorSet& set) {
  size_t digest = 0;
  for (const NamedTensor& item : set.tensors) digest += std::hash<std::string>()(item.name + item.tensor.alias_key());
  return digest;
}

void apply_rule(TensorSet& set, const Json& rule) {
  for (const auto& [key, value] : to_object(rule)) {
    if (!is_word_of("rename rename_regex stack concat unstack split transpose to dim dims sizes comment", key))
      fail_invalid("'{}' is no key of a rule", printable(key));
  }
  if (rule.contains("stack") || rule.contains("concat")) return combine(set, rule, rule.contains("stack"));
  if (rule.contains("unstack") || rule.contains("split")) return divide(set, rule, rule.contains("unstack"));
  if (rule.contains("transpose")) return transpose(set, rule);
  const bool by_prefix = rule.contains("rename");
  if (!by_prefix && !rule.contains("rename_regex"))
    fail_invalid("it has none of rename, rename_regex, stack, concat, unstack, split and transpose");
  const Renamer::Rules pair{{to_text(rule.at(by_prefix ? "rename" : "rename_regex")), to_text(rule.at("to"))}};
  Renamer rename(by_prefix ? pair : Renamer::Rules{}, by_prefix ? Renamer::Rules{} : pair);
  for (NamedTensor& item : set.tensors) item.name = rename(item.name);
}

}  // namespace

TensorSet mapped(TensorSet set, const Path& map, InputFiles& files) {
  if (map.empty()) return set;
  const Json document = read_json(*files.open(map));
  set.unmapped = std::make_shared<const std::vector<NamedTensor>>(set.tensors);
  for (NamedTensor& item : set.tensors) item.stored_as = {item.name};
  reading_json(map.string(), [&] {
    if (document.contains("version") && integer_at(document, "version") != kMapFormatVersion)
      fail_invalid("map version {} is not one that this pt2kit knows; upgrade pt2kit", integer_at(document, "version"));
    size_t number = 0;
    for (const Json& rule : to_array(document.at("rules"))) {
      const size_t before = digest_of(set);
      reading_json(fmt::format("rule {}", ++number), [&] { apply_rule(set, rule); });
      if (digest_of(set) == before)
        set.idle_map_rules.push_back(fmt::format("rule {} of {} changes no tensor", number, map.string()));
    }
  });
  return set;
}

}  // namespace pt2kit
