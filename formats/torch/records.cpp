#include "formats/torch/records.h"

#include "formats/support/limits.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr int64_t kStridedLayout = 7;

int64_t read_size(const Json& size) {
  if (const Json& plain = member_or_null(size, "as_int"); !plain.is_null()) return to_integer(plain);
  const Json& hint = member_or_null(member_or_null(size.at("as_expr"), "hint"), "as_int");
  return hint.is_null() ? -1 : to_integer(hint);
}

Shape read_sizes(const Json& sizes) {
  Shape values;
  for (const Json& size : to_array(sizes)) values.push_back(read_size(size));
  return values;
}

Json size_records(const Shape& values) {
  Json records = Json::array();
  for (const int64_t value : values) records.push_back({{"as_int", value}});
  return records;
}

/// Consumes one term of sympy's `srepr`, such as `Mul(Integer(2), Symbol('s0', positive=True))`.
std::string sympy_term(std::string_view& text, uint64_t depth) {
  const size_t end = std::min(text.find_first_of("(,)"), text.size());
  std::string head(text.substr(0, end));
  text.remove_prefix(end);
  std::erase(head, ' ');
  std::erase(head, '\'');
  if (!text.starts_with('(') || depth > limits::kNesting) return head;
  std::vector<std::string> operands;
  while (text.starts_with(',') || (operands.empty() && text.starts_with('('))) {
    text.remove_prefix(1);
    operands.push_back(sympy_term(text, depth + 1));
  }
  if (text.starts_with(')')) text.remove_prefix(1);
  if (head == "Symbol" || head == "Integer") return operands.front();
  if (head == "Add") return depth == 0 ? join(operands, " + ") : "(" + join(operands, " + ") + ")";
  return head == "Mul" ? join(operands, "*") : head + "(" + join(operands, ", ") + ")";
}

}  // namespace

Device read_device(const Json& record) {
  const Json& index = member_or_null(record, "index");
  return {to_text(record.at("type")), index.is_null() ? -1 : static_cast<int>(to_integer(index))};
}

bool write_device(Json& record, const Device& device) {
  if (record.is_object() && read_device(record) == device) return false;
  record["type"] = device.type;
  record["index"] = device.is_cpu() || device.is_meta() ? Json() : Json(device.ordinal());
  return true;
}

std::string schema_dtype_name(int64_t code) {
  const auto dtype = dtype_from_schema(code);
  return dtype ? std::string(name_of(*dtype)) : fmt::format("unknown({})", code);
}

TensorMeta read_tensor_meta(const Json& record) {
  TensorMeta meta;
  const int64_t code = to_integer(record.at("dtype"));
  if (const auto dtype = dtype_from_schema(code)) {
    meta.dtype = *dtype;
  } else {
    meta.unknown_dtype = schema_dtype_name(code);
    meta.opaque = fmt::format("of dtype code {}, which is newer than this pt2kit", code);
  }
  meta.layout = {read_sizes(record.at("sizes")), read_sizes(record.at("strides")),
                 read_size(record.at("storage_offset"))};
  meta.device = read_device(record.at("device"));
  meta.requires_grad = record.at("requires_grad").get<bool>();
  if (to_integer(record.at("layout")) != kStridedLayout) meta.opaque = "a sparse or MKL-DNN tensor";
  return meta;
}

Json tensor_meta_record(const TensorMeta& meta) {
  Json record = {{"dtype", info(meta.dtype).schema_code},
                 {"sizes", size_records(meta.layout.shape)},
                 {"requires_grad", meta.requires_grad},
                 {"device", nullptr},
                 {"strides", size_records(meta.layout.strides)},
                 {"storage_offset", {{"as_int", meta.layout.offset}}},
                 {"layout", kStridedLayout}};
  write_device(record["device"], meta.device);
  return record;
}

std::string size_text(const Json& size) {
  if (const Json& plain = member_or_null(size, "as_int"); !plain.is_null()) return std::to_string(to_integer(plain));
  std::string_view text = to_text(size.at("as_expr").at("expr_str"));
  // Older versions write the expression itself.
  return text.find("Symbol(") == std::string_view::npos ? std::string(text) : sympy_term(text, 0);
}

}  // namespace pt2kit
