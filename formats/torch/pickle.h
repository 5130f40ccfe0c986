#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace pt2kit {

/// One object of a pickle, as inert data: a call records what would be called, and nothing runs.
struct PickleValue {
  enum class Kind : uint8_t {
    none,
    boolean,
    integer,
    big_integer,  // `text` holds its little-endian bytes.
    floating,     // `integer` holds its bits.
    text,
    bytes,
    byte_array,
    tuple,
    list,
    dict,
    set,
    frozen_set,
    global,      // `text` is "module\nname".
    persistent,  // `items` is the id.
    reduce,      // `items` is the callable and the arguments.
    new_object,  // `items` is the class, the arguments and perhaps the keyword arguments.
  };

  Kind kind = Kind::none;
  bool members_are_pairs = false;
  int64_t integer = 0;
  std::string text = {};
  std::vector<PickleValue*> items = {};  // Fixed when the object is made.
  /// The values that were added after the object was made: elements, or keys and values in turn.
  std::vector<PickleValue*> members = {};
  PickleValue* state = nullptr;

  /// Whether this is a call of `module.name`.
  bool calls(std::string_view module, std::string_view name) const;
  /// The value of a dictionary's key, or of an object's attribute. Null if there is none, or if it is None.
  const PickleValue* find(std::string_view key) const;
  /// "module.name" for a global, else "".
  std::string global_name() const;

  // Each accessor fails if the value is of another kind.
  int64_t as_integer() const;
  const std::string& as_text() const;
  const std::vector<PickleValue*>& as_sequence(size_t at_least = 0) const;
};

/// Owns a graph of values, which may share objects and hold cycles.
class Pickle {
 public:
  Pickle() = default;
  Pickle(Pickle&&) noexcept = default;
  Pickle& operator=(Pickle&&) noexcept = default;
  ~Pickle() = default;

  PickleValue* make(PickleValue value);
  PickleValue* integer(int64_t value) { return make({.kind = PickleValue::Kind::integer, .integer = value}); }
  PickleValue* boolean(bool value) { return make({.kind = PickleValue::Kind::boolean, .integer = value ? 1 : 0}); }
  PickleValue* text(std::string value) { return make({.kind = PickleValue::Kind::text, .text = std::move(value)}); }
  PickleValue* compound(PickleValue::Kind kind, std::vector<PickleValue*> items) {
    return make({.kind = kind, .items = std::move(items)});
  }
  PickleValue* tuple(std::vector<PickleValue*> items) { return compound(PickleValue::Kind::tuple, std::move(items)); }
  PickleValue* global(std::string_view module, std::string_view name);
  PickleValue* call(std::string_view module, std::string_view name, std::vector<PickleValue*> arguments);

  /// Every "module.name" that loading the pickle would import, sorted.
  std::vector<std::string> imports() const;

  /// The number of references among the pickle's values.
  uint64_t reference_count() const;

  PickleValue* root = nullptr;
  int protocol = 2;

 private:
  std::deque<PickleValue> values_;
};

/// Reads one pickle of protocol 2 to 5 from the front of `data`, and leaves the rest there.
Pickle read_pickle(std::string_view& data);

/// Writes with the opcodes of protocol 2 wherever they serve, as PyTorch's safe loader requires.
std::string write_pickle(const Pickle& pickle);

}  // namespace pt2kit
