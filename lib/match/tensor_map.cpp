#include "lib/match/tensor_map.h"

#include <numeric>

#include "formats/io/json.h"
#include "formats/support/text.h"
#include "lib/match/name_matcher.h"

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

void insert_axis(Tensor& tensor, size_t axis) {
  const auto insert = [&](Shape& values, int64_t value) {
    values.insert(values.begin() + static_cast<ptrdiff_t>(axis), value);
  };
  insert(tensor.shape, 1);
  for (Piece& piece : tensor.pieces) {
    insert(piece.layout.shape, 1);
    insert(piece.layout.strides, 1);
    insert(piece.origin, 0);
  }
}

Tensor concatenate(std::map<int64_t, NamedTensor>& parts, const Json& dim, bool stack) {
  Tensor whole;
  int64_t expected = 0;
  for (auto& [position, part] : parts) {
    if (position != expected++) refuse("part {} is missing", expected - 1);
    if (!part.unreadable.empty()) refuse("{} is {}", printable(part.name), part.unreadable);
    Tensor& tensor = part.tensor;
    const size_t axis = axis_of(dim, tensor.shape.size() + (stack ? 1 : 0));
    if (stack) insert_axis(tensor, axis);
    const int64_t length = std::exchange(tensor.shape[axis], 0);
    if (position == 0) whole = {tensor.dtype, tensor.shape, {}};
    const int64_t start = axis < whole.shape.size() ? std::exchange(whole.shape[axis], 0) : 0;
    if (tensor.dtype != whole.dtype || tensor.shape != whole.shape)
      refuse("{} differs from the parts before it in dtype or shape", printable(part.name));
    whole.shape[axis] = checked_add(start, length);
    for (Piece& piece : tensor.pieces) {
      piece.origin[axis] += start;
      whole.pieces.push_back(std::move(piece));
    }
  }
  whole.count();
  return whole;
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
    if (!capture(to_text(rule.at("transpose")), item.name)) continue;
    std::vector<size_t> order(item.tensor.shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::swap(order[axis_of(dims.at(0), order.size())], order[axis_of(dims.at(1), order.size())]);
    item.tensor = item.tensor.permuted(order);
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
    if (!matches_any({"rename", "rename_regex", "stack", "concat", "transpose", "to", "dim", "dims", "comment"}, key))
      fail_invalid("'{}' is no key of a rule", printable(key));
  }
  if (rule.contains("stack") || rule.contains("concat")) return combine(set, rule, rule.contains("stack"));
  if (rule.contains("transpose")) return transpose(set, rule);
  const bool by_prefix = rule.contains("rename");
  if (!by_prefix && !rule.contains("rename_regex"))
    fail_invalid("it has none of rename, rename_regex, stack, concat and transpose");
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
