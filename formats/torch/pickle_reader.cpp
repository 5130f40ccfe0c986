#include <algorithm>
#include <unordered_map>

#include "formats/io/bytes.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/torch/opcodes.h"
#include "formats/torch/pickle.h"

namespace pt2kit {
namespace {

std::string_view next_line(ByteReader& in) {
  const std::string_view text = in.take(in.rest().find('\n'));
  in.take(1);
  return text;
}

/// Passes over what follows an opcode.
void skip_operand(Opcode opcode, ByteReader& in) {
  switch (opcode) {
    case Opcode::proto:
    case Opcode::binint1:
    case Opcode::binput:
    case Opcode::binget: in.take(1); break;
    case Opcode::binint2: in.take(2); break;
    case Opcode::binint:
    case Opcode::long_binput:
    case Opcode::long_binget: in.take(4); break;
    case Opcode::binfloat:
    case Opcode::frame: in.take(8); break;
    case Opcode::long1:
    case Opcode::short_binstring:
    case Opcode::short_binunicode:
    case Opcode::short_binbytes: in.take(in.next<uint8_t>()); break;
    case Opcode::long4:
    case Opcode::binstring:
    case Opcode::binunicode:
    case Opcode::binbytes: in.take(in.next<uint32_t>()); break;
    case Opcode::binunicode8:
    case Opcode::binbytes8:
    case Opcode::bytearray8: in.take(in.next<uint64_t>()); break;
    case Opcode::global:
      next_line(in);
      next_line(in);
      break;
    default: break;
  }
}

/// One byte of a pickle can take a hundred in memory. So the values are counted before any is made.
void check_value_count(std::string_view data) {
  if (data.size() <= limits::kPickleValues) return;
  ByteReader in(data, "the pickle");
  uint64_t made = 0;
  uint64_t remembered = 0;
  uint64_t reused = 0;
  uint64_t groups = 0;
  for (auto opcode = in.next<Opcode>(); opcode != Opcode::stop; opcode = in.next<Opcode>()) {
    skip_operand(opcode, in);
    switch (opcode) {
      case Opcode::binput:
      case Opcode::long_binput:
      case Opcode::memoize: ++remembered; break;
      case Opcode::binget:
      case Opcode::long_binget:
      case Opcode::dup: ++reused; break;
      case Opcode::mark: ++groups; break;
      case Opcode::proto:
      case Opcode::frame:
      case Opcode::pop:
      case Opcode::pop_mark:
      case Opcode::build:
      case Opcode::append:
      case Opcode::appends:
      case Opcode::additems:
      case Opcode::setitem:
      case Opcode::setitems: break;
      default: ++made;
    }
    if (std::max({made, remembered, reused, groups}) > limits::kPickleValues)
      fail_invalid("the pickle holds more than the limit of {} values", limits::kPickleValues);
  }
}

class PickleReader {
 public:
  explicit PickleReader(std::string_view data) : in_(data, "the pickle") {}

  Pickle read(std::string_view& rest) {
    for (auto opcode = in_.next<Opcode>(); opcode != Opcode::stop; opcode = in_.next<Opcode>()) {
      if (!read_scalar(opcode) && !read_container(opcode) && !read_object(opcode) && !read_control(opcode)) {
        fail_invalid("the pickle has the opcode 0x{:02x}, which protocols 2 to 5 do not use for data",
                     static_cast<unsigned>(opcode));
      }
    }
    pickle_.root = pop();
    rest = in_.rest();
    return std::move(pickle_);
  }

 private:
  using Kind = PickleValue::Kind;
  using Values = std::vector<PickleValue*>;

  bool read_scalar(Opcode opcode) {
    switch (opcode) {
      case Opcode::none: return push(pickle_.make({}));
      case Opcode::newtrue:
      case Opcode::newfalse: return push(pickle_.boolean(opcode == Opcode::newtrue));
      case Opcode::binint: return push(pickle_.integer(in_.next<int32_t>()));
      case Opcode::binint1: return push(pickle_.integer(in_.next<uint8_t>()));
      case Opcode::binint2: return push(pickle_.integer(in_.next<uint16_t>()));
      case Opcode::long1: return push_long(in_.take(in_.next<uint8_t>()));
      case Opcode::long4: return push_long(in_.take(in_.next<uint32_t>()));
      case Opcode::binfloat:
        return push(
            pickle_.make({Kind::floating, false, static_cast<int64_t>(__builtin_bswap64(in_.next<uint64_t>()))}));
      case Opcode::short_binstring:
      case Opcode::short_binunicode: return push_string<uint8_t>(Kind::text);
      case Opcode::binstring:
      case Opcode::binunicode: return push_string<uint32_t>(Kind::text);
      case Opcode::binunicode8: return push_string<uint64_t>(Kind::text);
      case Opcode::short_binbytes: return push_string<uint8_t>(Kind::bytes);
      case Opcode::binbytes: return push_string<uint32_t>(Kind::bytes);
      case Opcode::binbytes8: return push_string<uint64_t>(Kind::bytes);
      case Opcode::bytearray8: return push_string<uint64_t>(Kind::byte_array);
      default: return false;
    }
  }

  bool read_container(Opcode opcode) {
    switch (opcode) {
      case Opcode::empty_tuple: return push(pickle_.tuple({}));
      case Opcode::tuple1: return push(pickle_.tuple(pop_many(1)));
      case Opcode::tuple2: return push(pickle_.tuple(pop_many(2)));
      case Opcode::tuple3: return push(pickle_.tuple(pop_many(3)));
      case Opcode::tuple: return push(pickle_.tuple(pop_to_mark()));
      case Opcode::frozenset: return push(pickle_.compound(Kind::frozen_set, pop_to_mark()));
      case Opcode::empty_list: return push(pickle_.make({Kind::list}));
      case Opcode::empty_dict: return push(pickle_.make({Kind::dict, true}));
      case Opcode::empty_set: return push(pickle_.make({Kind::set}));
      case Opcode::append: return extend(pop_many(1), false);
      case Opcode::appends:
      case Opcode::additems: return extend(pop_to_mark(), false);
      case Opcode::setitem: return extend(pop_many(2), true);
      case Opcode::setitems: return extend(pop_to_mark(), true);
      default: return false;
    }
  }

  bool read_object(Opcode opcode) {
    switch (opcode) {
      case Opcode::global: {
        const std::string_view module = next_line(in_);
        return push(pickle_.global(module, next_line(in_)));
      }
      case Opcode::stack_global: {
        const Values names = pop_many(2);
        for (const PickleValue* name : names) {
          const std::string& text = name->as_text();
          if (text.size() > limits::kNameBytes || text.find('\n') != std::string::npos)
            fail_invalid("the pickle imports a malformed name");
        }
        return push(pickle_.global(names[0]->text, names[1]->text));
      }
      case Opcode::binpersid: return push(pickle_.compound(Kind::persistent, pop_many(1)));
      case Opcode::reduce: return push(pickle_.compound(Kind::reduce, pop_many(2)));
      case Opcode::newobj: return push(pickle_.compound(Kind::new_object, pop_many(2)));
      case Opcode::newobj_ex: return push(pickle_.compound(Kind::new_object, pop_many(3)));
      case Opcode::build: {
        PickleValue* state = pop();
        top()->state = state;
        return true;
      }
      default: return false;
    }
  }

  bool read_control(Opcode opcode) {
    switch (opcode) {
      case Opcode::proto: pickle_.protocol = in_.next<uint8_t>(); break;
      case Opcode::frame: in_.next<uint64_t>(); break;
      case Opcode::mark: marks_.push_back(stack_.size()); break;
      case Opcode::pop: pop(); break;
      case Opcode::pop_mark: pop_to_mark(); break;
      case Opcode::dup: return push(top());
      case Opcode::binput: return remember(in_.next<uint8_t>());
      case Opcode::long_binput: return remember(in_.next<uint32_t>());
      case Opcode::memoize: return remember(memo_.size());
      case Opcode::binget: return recall(in_.next<uint8_t>());
      case Opcode::long_binget: return recall(in_.next<uint32_t>());
      default: return false;
    }
    return true;
  }

  template <typename Length>
  bool push_string(Kind kind) {
    return push(pickle_.make({.kind = kind, .text = std::string(in_.take(in_.next<Length>()))}));
  }

  bool push_long(std::string_view digits) {
    if (digits.size() > sizeof(int64_t))
      return push(pickle_.make({.kind = Kind::big_integer, .text = std::string(digits)}));
    int64_t value = !digits.empty() && static_cast<uint8_t>(digits.back()) >= 0x80 ? -1 : 0;
    if (!digits.empty()) std::memcpy(&value, digits.data(), digits.size());
    return push(pickle_.integer(value));
  }

  bool extend(const Values& values, bool pairs) {
    PickleValue& target = *top();
    const bool is_object = target.kind == Kind::reduce || target.kind == Kind::new_object;
    if (is_object && target.members.empty()) target.members_are_pairs = pairs;
    const bool grows = is_object || target.kind == Kind::list || target.kind == Kind::dict || target.kind == Kind::set;
    if (!grows || target.members_are_pairs != pairs || (pairs && values.size() % 2 != 0)) {
      fail_invalid("the pickle adds items to something that cannot hold them");
    }
    target.members.insert(target.members.end(), values.begin(), values.end());
    return true;
  }

  bool remember(uint64_t slot) {
    memo_[slot] = top();
    return true;
  }
  bool recall(uint64_t slot) {
    const auto found = memo_.find(slot);
    if (found == memo_.end()) fail_invalid("the pickle refers to an object that it never made");
    return push(found->second);
  }

  bool push(PickleValue* value) {
    stack_.push_back(value);
    return true;
  }
  void require(size_t count) const {
    if (stack_.size() < count + (marks_.empty() ? 0 : marks_.back()))
      fail_invalid("the pickle takes more values than it made");
  }
  PickleValue* top() const {
    require(1);
    return stack_.back();
  }
  PickleValue* pop() { return pop_many(1).front(); }
  Values pop_many(size_t count) {
    require(count);
    Values values(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return values;
  }
  Values pop_to_mark() {
    if (marks_.empty()) fail_invalid("the pickle closes a group that it never opened");
    Values values = pop_many(stack_.size() - marks_.back());
    marks_.pop_back();
    return values;
  }

  ByteReader in_;
  Pickle pickle_;
  Values stack_;
  std::vector<size_t> marks_;
  std::unordered_map<uint64_t, PickleValue*> memo_;
};

}  // namespace

Pickle read_pickle(std::string_view& data) {
  check_value_count(data);
  return PickleReader(data).read(data);
}

}  // namespace pt2kit
