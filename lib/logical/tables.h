#pragma once

#include <cstdint>
#include <string_view>
#include <unordered_map>
#include "formats/pt2/target.h"

namespace pt2kit {

/// How the bytes of a weight stand for its values.
enum class Scheme : uint8_t { plain, rowwise_8_bit, rowwise_4_bit, table_batched };

/// The quantized tables of a model, by name. Only the operator that reads one shows it.
std::unordered_map<std::string_view, Scheme> find_quantized_tables(const Model& model);

}  // namespace pt2kit
