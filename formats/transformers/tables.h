#pragma once

// The two tables that scripts/make-conversion-table writes.

#include "formats/io/json.h"

namespace pt2kit {

/// The list of rules that transformers has under the name of a class or a model type, or null.
Json conversion_rules_of(const std::string& key);

/// What the table says of one class. A class that it does not list is taken for its type's base model with a head.
struct ClassRecord {
  /// A submodel, which has a class of its own.
  struct Part {
    std::string path;
    std::string config_key;  // The key is empty if the part shares its parent's config.
    std::string type;
    std::string class_name;
  };

  ClassRecord(const std::string& type, const std::string& class_name);

  bool is_known_type = false;
  std::string base_class;
  std::string prefix;
  std::vector<Part> parts;
  Json details;
};

/// The text of a config's `model_type`, or "".
std::string model_type_of(const Json& config);
/// The first of a config's `architectures`, or "".
std::string class_name_of(const Json& config);

}  // namespace pt2kit
