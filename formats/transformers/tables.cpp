#include "formats/transformers/tables.h"

#include <algorithm>
#include <array>

#include "formats/support/text.h"

namespace pt2kit {
namespace {

struct TableRow {
  std::string_view keys;  // Spaces separate the keys.
  std::string_view json;
};

constexpr auto kConversionRules = std::to_array<TableRow>({
#include "formats/transformers/conversion_rules.inc"
});

constexpr auto kModelTypes = std::to_array<TableRow>({
#include "formats/transformers/model_types.inc"
});

Json look_up(std::span<const TableRow> table, const std::string& key) {
  const auto row = std::ranges::find_if(table, [&](const TableRow& one) {
    return !key.empty() && one.keys.find(key) != std::string_view::npos && is_word_of(one.keys, key);
  });
  return row == table.end() ? Json() : parse_json(row->json, "a table of transformers");
}

std::string text_or_empty(const Json& value) { return value.is_string() ? to_text(value) : ""; }

}  // namespace

Json conversion_rules_of(const std::string& key) { return look_up(kConversionRules, key); }

ClassRecord::ClassRecord(const std::string& type, const std::string& class_name) {
  const Json row = look_up(kModelTypes, type);
  if (row.is_null()) return;
  is_known_type = true;
  base_class = to_text(row.at("base"));
  details = member_or_null(row, class_name).is_object() ? row.at(class_name) : Json::object();
  prefix = to_text((details.contains("prefix") ? details : row).at("prefix"));
  for (const Json& part : member_or_null(details, "parts"))
    parts.push_back({to_text(part[0]), to_text(part[1]), to_text(part[2]), to_text(part[3])});
  if (parts.empty() && class_name != base_class && !base_class.empty()) parts.push_back({prefix, "", type, base_class});
}

std::string model_type_of(const Json& config) { return text_or_empty(member_or_null(config, "model_type")); }

std::string class_name_of(const Json& config) {
  const Json& names = member_or_null(config, "architectures");
  return names.is_array() && !names.empty() ? text_or_empty(names[0]) : "";
}

}  // namespace pt2kit
