#include "formats/transformers/load_rules.h"

#include <map>

#include "formats/support/text.h"
#include "formats/transformers/tables.h"

namespace pt2kit {
namespace {

/// Fills in the `\1` to `\9` of a new name.
std::string with_groups(std::string_view pattern, const std::vector<std::string_view>& groups) {
  std::string text;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const bool is_group = pattern[i] == '\\' && i + 1 < pattern.size();
    text += is_group ? groups.at(static_cast<size_t>(pattern[++i] - '0')) : pattern.substr(i, 1);
  }
  return text;
}

}  // namespace

LoadRules::LoadRules(const Json& config) : prefix_(ClassRecord(model_type_of(config), class_name_of(config)).prefix) {
  add_model(config, model_type_of(config), class_name_of(config), "", {});
  add_rules(conversion_rules_of("legacy"), "");
}

void LoadRules::add_model(const Json& config, const std::string& type, const std::string& class_name,
                          const std::string& scope, std::set<std::string> claimed) {
  if (const Json own = conversion_rules_of(class_name); !own.is_null()) {
    if (claimed.insert(class_name).second) add_rules(own, scope);
  } else if (claimed.insert(type).second) {
    add_rules(conversion_rules_of(type), scope);
  }
  for (ClassRecord::Part& part : ClassRecord(type, class_name).parts) {
    const Json& nested = part.config_key.empty() ? config : member_or_null(config, part.config_key);
    // A config may choose another type for a part than the default, such as another vision tower.
    if (const std::string chosen = model_type_of(nested);
        !part.config_key.empty() && !chosen.empty() && chosen != part.type) {
      part.type = chosen;
      part.class_name = part.class_name.ends_with("ForCausalLM") ? "" : ClassRecord(chosen, "").base_class;
    }
    add_model(nested, part.type, part.class_name, scope + part.path + ".", claimed);
  }
}

void LoadRules::add_rules(const Json& rules, const std::string& scope) {
  using enum LoadedLayout;
  const std::map<std::string, LoadedLayout> layouts{{"rename", same},
                                                    {"stack", stacked},
                                                    {"chunk", chunked},
                                                    {"transpose", transposed},
                                                    {"transpose_to_fit", transposed_to_fit}};
  for (const Json& row : rules) {
    const auto layout = layouts.find(to_text(row[0]));
    if (layout == layouts.end()) continue;  // The tensors of such a rule keep their names, and so fit no weight.
    Rule& rule = (layout->second == same ? renamings_ : converters_).emplace_back(Rule{scope, layout->second, {}, {}});
    for (const Json& pattern : row[1]) rule.from.emplace_back(to_text(pattern), fail_invalid);
    for (const Json& name : row[2]) rule.to.push_back(to_text(name));
  }
}

std::optional<LoadedName> LoadRules::Rule::apply(const std::string& name) const {
  if (!name.starts_with(scope)) return std::nullopt;
  for (size_t part = 0; part < from.size(); ++part) {
    const std::vector<std::string_view> groups = from[part].groups_in(std::string_view(name).substr(scope.size()));
    if (groups.empty()) continue;
    LoadedName loaded{{}, layout};
    if (layout == LoadedLayout::stacked) {
      const std::optional<int64_t> expert = parse_integer(groups.at(1));
      if (!expert) return std::nullopt;
      loaded = {{}, layout, *expert, part, from.size()};
    }
    // transformers replaces the first place that has the matched text, which need not be the match.
    const size_t at = name.find(groups[0], scope.size());
    for (const std::string& pattern : to)
      loaded.names.emplace_back(name).replace(at, groups[0].size(), with_groups(pattern, groups));
    return loaded;
  }
  return std::nullopt;
}

LoadedName LoadRules::loaded_name(std::string stored) const {
  for (const Rule& rule : renamings_) {
    if (std::optional<LoadedName> renamed = rule.apply(stored)) stored = std::move(renamed->names[0]);
  }
  for (const Rule& rule : converters_) {
    if (std::optional<LoadedName> converted = rule.apply(stored)) return std::move(*converted);
  }
  return {{std::move(stored)}};
}

}  // namespace pt2kit
