#pragma once

#include <optional>
#include <string_view>
#include "formats/numeric/vector_kernels.h"
#include "formats/tensor/dtype.h"
#include "formats/tensor/layout.h"

namespace pt2kit {

/// The library whose arithmetic chooses the scales and the codes. Libraries that share a layout differ in some bits.
enum class Recipe : uint8_t { transformers, vllm, compressed_tensors, torchao, modelopt };

/// The word for `--recipe` that follows the target's own library, but keeps a global scale while the values fit.
constexpr std::string_view kKeepGlobalScale = "keep-global-scale";

std::string_view name_of(Recipe recipe);
/// The recipe of this name. Fails for an unknown name.
Recipe recipe_named(std::string_view name);

/// Codes of one byte, each of which stands for `(code - zero point) * scale`, with a scale for each block.
struct BlockScheme {
  Shape block;
  DType codes = DType::int8;
  DType scales = DType::float32;
  // The next members matter only for quantizing.
  Recipe recipe = Recipe::torchao;
  DType input = DType::float32;    // What the floats are rounded to first.
  DType working = DType::float32;  // The dtype that the recipe's arithmetic rounds to.
  float low = 0;                   // The range of the codes.
  float high = 0;
  /// The zero point of every block, unless each has its own.
  std::optional<float> fixed_zero = 0.0F;
  float least_scale = 0x1p-23F;    // Of torchao's integers.
  bool has_powers_of_two = false;  // Whether vLLM's scales are powers of two.

  /// A scheme that uses the whole range of the codes.
  static BlockScheme of(Shape block, DType codes, DType scales, Recipe recipe);
};

/// The scale and zero point that a recipe chooses for one block.
struct BlockParams {
  float scale = 1;
  float zero_point = 0;
  float factor = 1;  // The number that the block's values are multiplied or divided by.
  bool is_sound = true;
};

BlockParams choose_params(const BlockScheme& scheme, const Extremes& extremes);

/// The stages from a block's values to its codes. After each stage the values are rounded to the working dtype.
size_t stage_count(const BlockScheme& scheme);
ValueMap stage_of(const BlockScheme& scheme, const BlockParams& params, size_t stage);

}  // namespace pt2kit
