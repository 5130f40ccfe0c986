#include "formats/torch/pickle.h"

#include <algorithm>
#include <set>

#include "formats/support/fail.h"

namespace pt2kit {

bool PickleValue::calls(std::string_view module, std::string_view name) const {
  if (kind != Kind::reduce || items[0]->kind != Kind::global) return false;
  const std::string& called = items[0]->text;
  return called.size() == module.size() + 1 + name.size() && called.starts_with(module) && called.ends_with(name);
}

const PickleValue* PickleValue::find(std::string_view key) const {
  const PickleValue* holder = kind == Kind::dict || state == nullptr ? this : state;
  // An object that has slots keeps them in the second of two dictionaries.
  if (holder->kind == Kind::tuple && holder->items.size() == 2) holder = holder->items[1];
  for (size_t i = 0; holder->members_are_pairs && i + 1 < holder->members.size(); i += 2) {
    if (holder->members[i]->text == key && holder->members[i + 1]->kind != Kind::none) return holder->members[i + 1];
  }
  return nullptr;
}

std::string PickleValue::global_name() const {
  std::string name = kind == Kind::global ? text : "";
  std::ranges::replace(name, '\n', '.');
  return name;
}

int64_t PickleValue::as_integer() const {
  if (kind != Kind::integer && kind != Kind::boolean)
    fail_invalid("the pickle has no 64-bit integer where one belongs");
  return integer;
}

const std::string& PickleValue::as_text() const {
  if (kind != Kind::text) fail_invalid("the pickle has no string where one belongs");
  return text;
}

const std::vector<PickleValue*>& PickleValue::as_sequence(size_t at_least) const {
  const auto& sequence = kind == Kind::list ? members : items;
  if ((kind != Kind::tuple && kind != Kind::list) || sequence.size() < at_least) {
    fail_invalid("the pickle has no tuple of {} or more values where one belongs", at_least);
  }
  return sequence;
}

PickleValue* Pickle::make(PickleValue value) { return &values_.emplace_back(std::move(value)); }

PickleValue* Pickle::global(std::string_view module, std::string_view name) {
  return make({PickleValue::Kind::global, false, 0, fmt::format("{}\n{}", module, name)});
}

PickleValue* Pickle::call(std::string_view module, std::string_view name, std::vector<PickleValue*> arguments) {
  return compound(PickleValue::Kind::reduce, {global(module, name), tuple(std::move(arguments))});
}

uint64_t Pickle::reference_count() const {
  uint64_t count = 0;
  for (const PickleValue& value : values_) count += value.items.size() + value.members.size();
  return count;
}

std::vector<std::string> Pickle::imports() const {
  std::set<std::string> names;
  for (const PickleValue& value : values_) {
    if (value.kind == PickleValue::Kind::global) names.insert(value.global_name());
  }
  return {names.begin(), names.end()};
}

}  // namespace pt2kit
