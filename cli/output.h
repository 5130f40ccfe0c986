#pragma once

// Text for people. Everything that is printed passes through here, and is escaped on the way.

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <vector>

#include "lib/text/figure_text.h"
#include "pt2kit/error.h"

namespace pt2 {

constexpr size_t kLineWidth = 100;

template <typename... Args>
[[noreturn]] void fail_usage(fmt::format_string<Args...> format, Args&&... args) {
  throw pt2kit::Error(pt2kit::ErrorKind::usage, fmt::format(format, std::forward<Args>(args)...));
}

void print_line(std::string_view line = {});
/// Prints a line, and wraps it only on a terminal.
void print_record(std::string_view line);
template <typename... Args>
void say(fmt::format_string<Args...> format, Args&&... args) {
  print_line(fmt::format(format, std::forward<Args>(args)...));
}
/// Prints `text` after `lead`, broken at spaces to fit the line, with later lines indented as far as the lead.
void print_wrapped(std::string_view lead, std::string_view text);

/// Prints to standard error, with as many of the faults as fit a screen.
void print_error(const pt2kit::Error& error);
void print_warnings(const std::vector<std::string>& warnings);

using pt2kit::bytes_text;
using pt2kit::count_text;
using pt2kit::percent_text;

std::string seconds_text(double seconds);
std::string markdown_escaped(std::string_view text);
/// A count with its noun, such as "1 tensor" or "1,200 tensors".
std::string counted(uint64_t count, std::string_view noun);
std::string shape_text(const std::vector<int64_t>& shape);
/// Joins with commas. Past `most` items, says how many more there are.
std::string listed(const std::vector<std::string>& items, size_t most = SIZE_MAX);

/// Aligned columns. A first cell that would push its row past the line gets a line of its own.
class Table {
 public:
  /// `alignment` has an 'l' or an 'r' for each column.
  Table(std::string alignment, std::vector<std::string> header);
  void add(std::vector<std::string> row);
  void print() const;
  void print_markdown() const;

 private:
  std::string alignment_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace pt2
