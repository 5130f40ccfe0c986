#include <unordered_map>

#include "formats/io/bytes.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/torch/opcodes.h"
#include "formats/torch/pickle.h"

namespace pt2kit {
namespace {

class PickleWriter {
 public:
  std::string write(const Pickle& pickle) {
    emit(Opcode::proto, static_cast<uint8_t>(pickle.protocol));
    write_value(*pickle.root, 0);
    emit(Opcode::stop);
    return std::move(out_);
  }

 private:
  using Kind = PickleValue::Kind;

  template <typename... Operands>
  void emit(Opcode opcode, Operands... operands) {
    append(out_, opcode);
    (append(out_, operands), ...);
  }

  template <typename Length>
  void emit_string(Opcode opcode, std::string_view text) {
    emit(opcode, static_cast<Length>(text.size()));
    out_ += text;
  }

  void write_value(const PickleValue& value, uint64_t depth) {
    if (depth > limits::kNesting) fail_invalid("the pickle nests deeper than the limit of {}", limits::kNesting);
    if (const auto known = memo_.find(&value); known != memo_.end()) return emit(Opcode::long_binget, known->second);
    if (value.kind == Kind::tuple || value.kind == Kind::frozen_set) emit(Opcode::mark);
    for (const PickleValue* item : value.items) write_value(*item, depth + 1);
    create(value);
    if (value.kind >= Kind::text || value.kind == Kind::big_integer) {
      // A tuple on a cycle was written while its items were. That earlier tuple is the object, so this copy is dropped.
      const auto [known, is_new] = memo_.emplace(&value, static_cast<uint32_t>(memo_.size()));
      if (!is_new) return emit(Opcode::pop, Opcode::long_binget, known->second);
      emit(Opcode::long_binput, known->second);
    }
    if (!value.members.empty()) {
      emit(Opcode::mark);
      for (const PickleValue* member : value.members) write_value(*member, depth + 1);
      emit(value.members_are_pairs ? Opcode::setitems : value.kind == Kind::set ? Opcode::additems : Opcode::appends);
    }
    if (value.state != nullptr) {
      write_value(*value.state, depth + 1);
      emit(Opcode::build);
    }
  }

  void create(const PickleValue& value) {
    switch (value.kind) {
      case Kind::none: return emit(Opcode::none);
      case Kind::boolean: return emit(value.integer != 0 ? Opcode::newtrue : Opcode::newfalse);
      case Kind::integer:
        if (value.integer == static_cast<int32_t>(value.integer))
          return emit(Opcode::binint, static_cast<int32_t>(value.integer));
        return emit(Opcode::long1, uint8_t{sizeof(int64_t)}, value.integer);
      case Kind::big_integer:
        if (value.text.size() <= 0xff) return emit_string<uint8_t>(Opcode::long1, value.text);
        return emit_string<uint32_t>(Opcode::long4, value.text);
      case Kind::floating: return emit(Opcode::binfloat, __builtin_bswap64(static_cast<uint64_t>(value.integer)));
      case Kind::text: return emit_string<uint32_t>(Opcode::binunicode, value.text);
      case Kind::bytes: return emit_string<uint32_t>(Opcode::binbytes, value.text);
      case Kind::byte_array: return emit_string<uint64_t>(Opcode::bytearray8, value.text);
      case Kind::tuple: return emit(Opcode::tuple);
      case Kind::list: return emit(Opcode::empty_list);
      case Kind::dict: return emit(Opcode::empty_dict);
      case Kind::set: return emit(Opcode::empty_set);
      case Kind::frozen_set: return emit(Opcode::frozenset);
      case Kind::global:
        emit(Opcode::global);
        out_ += value.text + "\n";
        return;
      case Kind::persistent: return emit(Opcode::binpersid);
      case Kind::reduce: return emit(Opcode::reduce);
      case Kind::new_object: return emit(value.items.size() == 3 ? Opcode::newobj_ex : Opcode::newobj);
    }
  }

  std::string out_;
  std::unordered_map<const PickleValue*, uint32_t> memo_;
};

}  // namespace

std::string write_pickle(const Pickle& pickle) { return PickleWriter().write(pickle); }

}  // namespace pt2kit
