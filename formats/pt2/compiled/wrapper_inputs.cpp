#include "formats/pt2/compiled/wrapper_inputs.h"

#include <algorithm>
#include <map>

#include "formats/io/json.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr int64_t kMostInputAxes = 64;

/// The text between the first `open` and the next `close`, or "".
std::string_view enclosed(std::string_view text, std::string_view open, std::string_view close) {
  const size_t start = text.find(open);
  const size_t end = start == std::string_view::npos ? start : text.find(close, start + open.size());
  return end == std::string_view::npos ? "" : text.substr(start + open.size(), end - start - open.size());
}

/// The items of "2L*s0, f(s1, 3L)", with no suffix on their numbers.
std::vector<std::string> expressions_in(std::string_view list) {
  std::vector<std::string> items(list.empty() ? 0 : 1);
  int depth = 0;
  for (const char c : list) {
    depth += c == '(' ? 1 : c == ')' ? -1 : 0;
    std::string& item = items.back();
    const bool is_suffix = c == 'L' && !item.empty() && std::isdigit(static_cast<unsigned char>(item.back())) != 0;
    if (c == ',' && depth == 0) {
      items.emplace_back();
    } else if (!is_suffix && (c != ' ' || !item.empty())) {
      item += c;
    }
  }
  if (!items.empty() && items.back().empty()) items.pop_back();  // A list may end with a comma, as in "{3L, }".
  return items;
}

class InputReader {
 public:
  explicit InputReader(const std::vector<std::string>& variables) {
    for (const std::string& variable : variables) {
      positions_.emplace(variable, ports_.size());
      ports_.push_back({std::to_string(ports_.size())});
    }
  }

  void read_line(std::string_view line) {
    if (InputPort* typed = port_named(enclosed(line, "int32_t ", "_expected_dtype")))
      typed->dtype = enclosed(line, "aoti_torch_dtype_", "(");
    if (line.starts_with("if (") && line.ends_with(") {")) read_condition(split(enclosed(line, "if (", ") {"), ' '));
    if (line.starts_with("int64_t ") && line.ends_with("];")) {
      if (InputPort::Size* size = size_named(enclosed(line, " = ", ";")))
        size->text = enclosed(line, "int64_t ", " = ");
    }
    if (InputPort* asserted = port_named(enclosed(line, "assert_size_stride(", ","))) {
      const std::vector<std::string> sizes = expressions_in(enclosed(line, ", {", "}"));
      asserted->sizes.resize(sizes.size());
      for (size_t axis = 0; axis < sizes.size(); ++axis) asserted->sizes[axis].text = sizes[axis];
      asserted->strides = expressions_in(enclosed(line, "}, {", "}"));
    }
    if (line.starts_with("in_spec_ = R\"(")) name_keywords(enclosed(line, "R\"(", ")\";"));
  }

  std::vector<InputPort> finish() {
    for (InputPort& port : ports_) port.strides.resize(port.sizes.size());
    return std::move(ports_);
  }

 private:
  InputPort* port_named(std::string_view variable) {
    const auto found = positions_.find(variable);
    return found == positions_.end() ? nullptr : &ports_[found->second];
  }

  /// The item that a text such as "x_size[2]" or "x_stride[2]" names.
  template <typename Item>
  Item* item_named(std::string_view text, std::string_view marker, std::vector<Item> InputPort::* list) {
    InputPort* port = port_named(text.substr(0, text.find(marker)));
    const int64_t axis = parse_integer(enclosed(text, marker, "]")).value_or(-1);
    if (port == nullptr || axis < 0 || axis >= kMostInputAxes) return nullptr;
    std::vector<Item>& items = port->*list;
    items.resize(std::max(items.size(), static_cast<size_t>(axis) + 1));
    return &items[static_cast<size_t>(axis)];
  }

  InputPort::Size* size_named(std::string_view text) { return item_named(text, "_size[", &InputPort::sizes); }

  /// Reads a condition under which a check fails, such as "5 != x_size[1]" or "x_size[0] > 64".
  void read_condition(const std::vector<std::string_view>& words) {
    if (words.size() != 3) return;
    if (words[1] == "!=") {
      if (InputPort::Size* size = size_named(words[2])) size->text = words[0];
      if (std::string* stride = item_named(words[2], "_stride[", &InputPort::strides)) *stride = words[0];
    } else if (InputPort::Size* size = size_named(words[0])) {
      int64_t& bound = words[1] == "<" ? size->least : size->most;
      bound = parse_integer(words[2]).value_or(bound);
    }
  }

  /// Adds a name for each leaf of a tree: the keys that lead to it, or "".
  static void add_leaves(const Json& spec, const std::string& name, std::vector<std::string>& names) {
    if (member_or_null(spec, "type").is_null()) return void(names.push_back(name));
    const Json& context = member_or_null(spec, "context");
    const bool has_keys = context.is_string() && to_text(context).starts_with("[\"");
    const Json keys = has_keys ? parse_json(to_text(context), "the keys of an input") : Json::array();
    const Json::array_t& children = to_array(member_or_null(spec, "children_spec"));
    for (size_t i = 0; i < children.size(); ++i) {
      const bool is_keyed = i < keys.size() && keys[i].is_string();
      const std::string part = is_keyed ? to_text(keys[i]) : name.empty() ? "" : std::to_string(i);
      add_leaves(children[i], name.empty() ? part : fmt::format("{}_{}", name, part), names);
    }
  }

  void name_keywords(std::string_view spec) {
    std::vector<std::string> names;
    const Json tree = parse_json(spec, "the nesting of its inputs");
    if (tree.is_array() && tree.size() == 2) add_leaves(tree[1], "", names);
    // The compiler drops leaves that are no tensors, and does not say which.
    for (size_t i = 0; i < names.size() && names.size() == ports_.size(); ++i) {
      if (!names[i].empty()) ports_[i].name = names[i];
    }
  }

  std::map<std::string, size_t, std::less<>> positions_;
  std::vector<InputPort> ports_;
};

}  // namespace

std::vector<InputPort> parse_wrapper_inputs(std::string_view source, const std::vector<std::string>& variables) {
  InputReader reader(variables);
  for (const std::string_view line : split(source, '\n')) reader.read_line(trimmed(line));
  return reader.finish();
}

}  // namespace pt2kit
