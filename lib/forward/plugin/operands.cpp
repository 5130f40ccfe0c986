// Turns the export schema's arguments into operands.

#include <ATen/ScalarOps.h>

#include <array>
#include <map>

#include "graph.h"

namespace pt2kit::plugin {
namespace {

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

Operand::Conversion conversion_for(const c10::TypePtr& type) {
  const c10::TypeKind kind = without_optional(type)->kind();
  return kind == c10::TypeKind::TensorType  ? Operand::Conversion::to_tensor
         : kind == c10::TypeKind::FloatType ? Operand::Conversion::to_double
                                            : Operand::Conversion::none;
}

/// Infinities and NaN are written as strings.
double to_float(const Json& json) { return json.is_string() ? std::stod(json.get<std::string>()) : json.get<double>(); }

c10::IValue constant_of(const std::string& kind, const Json& body) {
  using c10::Layout;
  using c10::MemoryFormat;
  constexpr std::array kLayouts = {Layout::Sparse,    Layout::SparseCsr, Layout::SparseCsc, Layout::SparseBsr,
                                   Layout::SparseBsc, Layout::Mkldnn,    Layout::Strided};
  constexpr std::array kFormats = {MemoryFormat::Contiguous, MemoryFormat::ChannelsLast, MemoryFormat::ChannelsLast3d,
                                   MemoryFormat::Preserve};
  if (kind == "as_none") return {};
  if (kind == "as_int") return body.get<int64_t>();
  if (kind == "as_float") return to_float(body);
  if (kind == "as_bool") return body.get<bool>();
  if (kind == "as_string" || kind == "as_operator") return body.get<std::string>();
  if (kind == "as_scalar_type") return scalar_type_of(body.get<int64_t>());
  if (kind == "as_layout") return kLayouts.at(body.get<size_t>() - 1);
  if (kind == "as_memory_format") return kFormats.at(body.get<size_t>() - 1);
  if (kind == "as_complex") return c10::complex<double>(to_float(body.at("real")), to_float(body.at("imag")));
  if (kind != "as_device") throw std::runtime_error("the argument kind " + kind + " is not supported here");
  const Json& index = body.at("index");
  return c10::Device(body.at("type").get<std::string>() + (index.is_null() ? "" : ":" + index.dump()));
}

/// The kind of the items of each kind of list. It is empty where the items are unions that name their own kind.
const std::map<std::string, std::string>& item_kinds() {
  static const std::map<std::string, std::string> kinds = {
      {"as_tensors", "as_tensor"}, {"as_ints", "as_int"},
      {"as_floats", "as_float"},   {"as_bools", "as_bool"},
      {"as_strings", "as_string"}, {"as_sym_ints", ""},
      {"as_sym_floats", ""},       {"as_sym_bools", ""},
      {"as_optional_tensors", ""}, {"as_nested_tensors", "as_tensors"},
      {"as_int_lists", "as_ints"}, {"as_float_lists", "as_floats"}};
  return kinds;
}

}  // namespace

void convert(c10::IValue& value, Operand::Conversion conversion) {
  if (conversion == Operand::Conversion::to_double && (value.isInt() || value.isBool()))
    value = value.toScalar().toDouble();
  // The tensor is flagged as a wrapped number, so that it takes part in type promotion as a Python number does.
  if (conversion == Operand::Conversion::to_tensor && value.isScalar())
    value = at::native::wrapped_scalar_tensor(value.toScalar());
}

size_t Graph::slot_of(const std::string& name) {
  const auto [slot, is_new] = slots_.emplace(name, slot_count_);
  slot_count_ += is_new ? 1 : 0;
  return slot->second;
}

Operand Graph::value_operand(const std::string& name, const c10::TypePtr& type) {
  if (!slots_.contains(name)) throw std::runtime_error("the graph uses " + name + " before it defines it");
  return {Operand::Kind::value, {}, slot_of(name), false, weight_slots_.contains(slot_of(name)), conversion_for(type)};
}

Operand Graph::list_operand(const Json& items, const std::string& item_kind, const c10::TypePtr& type) {
  Operand list{Operand::Kind::list};
  if (const auto list_type = without_optional(type)->cast<c10::ListType>())
    list.item_type = list_type->getElementType();
  for (const Json& item : items)
    list.items.push_back(operand_for(item_kind.empty() ? item : Json{{item_kind, item}}, list.item_type));
  if (std::ranges::any_of(list.items, [](const Operand& item) { return item.kind != Operand::Kind::constant; }))
    return list;
  c10::impl::GenericList constant(list.item_type);
  for (const Operand& item : list.items) constant.push_back(item.constant);
  return {Operand::Kind::constant, constant};
}

Operand Graph::operand_for(const Json& argument, const c10::TypePtr& type) {
  if (!argument.is_object() || argument.empty()) throw std::runtime_error("an argument is empty");
  const std::string& kind = argument.begin().key();
  const Json& body = argument.front();
  if (kind == "as_tensor" || kind == "as_custom_obj") return value_operand(body.at("name"), type);
  if (kind == "as_name") return value_operand(body, type);
  if (kind == "as_sym_int" || kind == "as_sym_float" || kind == "as_sym_bool" || kind == "as_optional_tensor")
    return operand_for(body, type);
  if (const auto list = item_kinds().find(kind); list != item_kinds().end())
    return list_operand(body, list->second, type);
  if (kind == "as_string_to_argument") {
    Operand dict{Operand::Kind::dict};
    if (const auto dict_type = without_optional(type)->cast<c10::DictType>())
      dict.item_type = dict_type->getValueType();
    for (const auto& item : body.items()) {
      dict.items.push_back({Operand::Kind::constant, item.key()});
      dict.items.push_back(operand_for(item.value(), dict.item_type));
    }
    return dict;
  }
  Operand operand{Operand::Kind::constant, constant_of(kind, body)};
  convert(operand.constant, conversion_for(type));
  if (operand.constant.isString() && without_optional(type)->kind() == c10::TypeKind::DeviceObjType)
    operand.constant = c10::Device(operand.constant.toStringRef());
  return operand;
}

}  // namespace pt2kit::plugin
