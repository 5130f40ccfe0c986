#include "formats/pt2/compiled/wrapper_source.h"

#include <map>

#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

using Fields = std::map<std::string_view, std::string_view>;

std::string_view stripped_of(std::string_view text, std::string_view junk) {
  text.remove_prefix(std::min(text.find_first_not_of(junk), text.size()));
  return text.substr(0, text.find_last_not_of(junk) + 1);
}

/// Collects the lines `TABLE[ROW].FIELD = VALUE;`, whose rows come in order.
std::vector<Fields> read_assignments(const std::vector<std::string_view>& lines, std::string_view table) {
  std::vector<Fields> rows;
  for (std::string_view line : lines) {
    line = stripped_of(line, " \t\r;");
    const size_t close = line.find("].");
    const size_t equals = line.find(" = ");
    if (!line.starts_with(table) || equals == std::string_view::npos || close > equals) continue;
    const auto row = parse_integer(line.substr(table.size(), close - table.size()));
    if (!row) continue;
    if (*row == std::ssize(rows)) rows.emplace_back();
    if (*row != std::ssize(rows) - 1 || rows.empty()) fail_invalid("the rows of {}] are out of order", table);
    rows.back()[line.substr(close + 2, equals - close - 2)] = line.substr(equals + 3);
  }
  return rows;
}

std::string_view field(const Fields& fields, std::string_view name) {
  const auto found = fields.find(name);
  if (found == fields.end()) fail_invalid("a constant has no {}", name);
  return found->second;
}

int64_t cpp_integer(std::string_view text) {
  const auto value = parse_integer(stripped_of(text, " L"));
  if (!value || *value < 0) fail_invalid("'{}' is not a size", printable(text));
  return *value;
}

Shape cpp_integers(std::string_view text) {
  Shape values;
  text = stripped_of(text, "{} ");
  if (text.empty()) return values;
  for (const std::string_view item : split(text, ',')) values.push_back(cpp_integer(item));
  return values;
}

/// "float32" from "cached_torch_dtype_float32" or "aoti_torch_dtype_float32()".
std::string_view after(std::string_view text, std::string_view marker) {
  const size_t at = text.rfind(marker);
  return stripped_of(at == std::string_view::npos ? text : text.substr(at + marker.size()), "()");
}

WrapperConstant read_constant(const Fields& fields) {
  WrapperConstant constant;
  constant.name = stripped_of(field(fields, fields.contains("original_fqn") ? "original_fqn" : "name"), "\"");
  if (fields.contains("type")) constant.type = after(field(fields, "type"), "::");
  constant.data_bytes = static_cast<uint64_t>(cpp_integer(field(fields, "data_size")));
  constant.folded = field(fields, "from_folded") == "true";
  TensorMeta& meta = constant.meta;
  meta.layout = {cpp_integers(field(fields, "shape")), cpp_integers(field(fields, "stride")),
                 cpp_integer(field(fields, "offset"))};
  meta.layout.extent();
  meta.device.type = fields.contains("device_type") ? after(field(fields, "device_type"), "device_type_") : "";
  const std::string_view dtype_name = after(field(fields, "dtype"), "dtype_");
  if (const auto dtype = find_dtype(&DTypeInfo::name, dtype_name)) {
    meta.dtype = *dtype;
  } else {
    meta.unknown_dtype = dtype_name;
    meta.opaque = fmt::format("of dtype {}, which this pt2kit does not know", dtype_name);
  }
  if (fields.contains("layout") && field(fields, "layout").find("strided") == std::string_view::npos) {
    meta.opaque = "packed for MKL-DNN by freezing; compile with freezing off";
  }
  return constant;
}

}  // namespace

WrapperSource parse_wrapper_source(std::string_view text) {
  const std::vector<std::string_view> lines = split(text, '\n');
  WrapperSource source;
  for (const Fields& row : read_assignments(lines, "constants_info_[")) source.constants.push_back(read_constant(row));
  for (const Fields& row : read_assignments(lines, "inputs_info_["))
    source.inputs.emplace_back(stripped_of(field(row, "name"), "\""));
  for (const Fields& row : read_assignments(lines, "outputs_info_["))
    source.outputs.emplace_back(stripped_of(field(row, "name"), "\""));
  return source;
}

}  // namespace pt2kit
