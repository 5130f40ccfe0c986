#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace pt2kit {

bool is_utf8(std::string_view text);
std::vector<std::string_view> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

/// The text without white space at either end.
std::string_view trimmed(std::string_view text);
/// The text with its ASCII letters in lower case.
std::string lower_case(std::string_view text);

/// Parses the whole of `text` as a decimal integer.
std::optional<int64_t> parse_integer(std::string_view text);

/// Whether `name` equals one of the shell-style patterns or matches it. `*` crosses dots.
bool matches_any(const std::vector<std::string>& globs, const std::string& name);

/// Like `matches_any`, for a weight that may belong to a model. A glob with a colon is tried on "MODEL:NAME" too.
bool matches_weight(const std::vector<std::string>& globs, std::string_view model, const std::string& name);

/// Whether a weight passes `--only` and `--exclude`.
bool is_selected(std::string_view model, const std::string& name, const std::vector<std::string>& only,
                 const std::vector<std::string>& exclude);

/// The module that holds a name: "a.b" for "a.b.c", and "" for "c".
std::string_view parent_module(std::string_view name);
/// The last part of a name: "c" for "a.b.c".
std::string_view leaf_name(std::string_view name);
/// Whether `name` is `prefix` or lies below it: "a.b" is within "a", and "ab" is not.
bool is_within(std::string_view name, std::string_view prefix);

/// Whether `word` is in a list that is separated by spaces.
bool is_word_of(std::string_view list, std::string_view word);

/// Whether a relative path stays inside the folder that it starts from.
bool stays_inside(std::string_view path);

/// A short list, such as "a, b, c and 2 more".
std::string first_few(std::vector<std::string> names);
/// A count with its noun, such as "1 tensor" or "2 tensors".
std::string counted(uint64_t count, std::string_view noun);

}  // namespace pt2kit
