#include "cli/output.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include <sstream>
#include "cli/progress.h"

namespace pt2 {
namespace {

constexpr size_t kHangingIndent = 4;

void write_line(std::FILE* stream, std::string_view line) {
  clear_progress();
  const std::string text = pt2kit::printable(line.substr(0, line.find_last_not_of(' ') + 1)) + "\n";
  std::fwrite(text.data(), 1, text.size(), stream);
}

size_t width_of(std::string_view text) {
  return static_cast<size_t>(
      std::ranges::count_if(text, [](char byte) { return (static_cast<unsigned char>(byte) & 0xc0) != 0x80; }));
}

std::vector<std::string> wrapped(std::string_view text, std::string_view lead, size_t indent) {
  std::vector<std::string> lines{std::string(lead)};
  for (bool is_empty = true; !text.empty(); is_empty = false) {
    const std::string_view word = text.substr(0, text.find(' '));
    text.remove_prefix(std::min(word.size() + 1, text.size()));
    if (!is_empty && width_of(lines.back()) + width_of(word) > kLineWidth) lines.emplace_back(indent, ' ');
    lines.back().append(word).append(" ");
  }
  return lines;
}

/// Writes one record. In a log or a pipe the record stays on one line, so that grep can find it.
void write_record(std::FILE* stream, std::string_view line) {
  const bool is_to_copy = line.starts_with("  --");  // The line holds flags that a refusal suggests.
  if (isatty(fileno(stream)) == 0 || is_to_copy) return write_line(stream, line);
  const size_t indent = std::min(line.find_first_not_of(' '), line.size()) + kHangingIndent;
  for (const std::string& part : wrapped(line, "", indent)) write_line(stream, part);
}

}  // namespace

std::string seconds_text(double seconds) {
  if (seconds >= 0.9995) return fmt::format("{:.2f} s", seconds);
  return seconds >= 0.9995e-3 ? fmt::format("{:.3g} ms", seconds * 1e3) : fmt::format("{:.3g} µs", seconds * 1e6);
}

std::string markdown_escaped(std::string_view text) {
  std::string out;
  for (const char c : text) {
    if (std::string_view("\\`*_[]<>|&~#!$@").find(c) != std::string_view::npos) out += '\\';
    out += c;
  }
  return out;
}

void print_line(std::string_view line) { write_line(stdout, line); }

void print_record(std::string_view line) { write_record(stdout, line); }

void print_wrapped(std::string_view lead, std::string_view text) {
  for (const std::string& line : wrapped(text, lead, width_of(lead))) print_line(line);
}

void print_error(const pt2kit::Error& error) {
  constexpr size_t kMostLines = 30;
  std::vector<std::string> lines;
  std::istringstream message(fmt::format("pt2: error: {}", error.what()));
  for (std::string line; std::getline(message, line);) lines.push_back(std::move(line));
  const auto height = [is_wrapped = isatty(STDERR_FILENO) != 0](const std::string& line) {
    return is_wrapped ? wrapped(line, "", kHangingIndent + 2).size() : 1;
  };
  size_t total = 0;
  for (const std::string& line : lines) total += height(line);
  // The faults follow the first line, and the advice follows them.
  const size_t faults = error.faults().size();
  size_t shown = faults;
  while (shown > 1 && total + (shown < faults ? 1 : 0) > kMostLines) total -= height(lines[shown--]);
  for (size_t i = 0; i < lines.size(); ++i) {
    if (i <= shown || i > faults) write_record(stderr, lines[i]);
    if (i == shown && shown < faults)
      write_line(stderr, fmt::format("  and {} more, which --json lists", count_text(faults - shown)));
  }
}

void print_warnings(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) write_record(stderr, "pt2: warning: " + warning);
}

std::string counted(uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count_text(count), noun, count == 1 ? "" : "s");
}

std::string shape_text(const std::vector<int64_t>& shape) {
  std::vector<std::string> sizes;
  for (const int64_t size : shape) sizes.push_back(std::to_string(size));
  return "[" + listed(sizes) + "]";
}

std::string listed(const std::vector<std::string>& items, size_t most) {
  std::string text;
  for (size_t i = 0; i < std::min(items.size(), most); ++i) text.append(i == 0 ? "" : ", ").append(items[i]);
  return items.size() > most ? fmt::format("{} and {} more", text, count_text(items.size() - most)) : text;
}

Table::Table(std::string alignment, std::vector<std::string> header) : alignment_(std::move(alignment)) {
  add(std::move(header));
}

void Table::add(std::vector<std::string> row) {
  for (std::string& cell : row) cell = pt2kit::printable(cell);
  rows_.push_back(std::move(row));
}

void Table::print() const {
  constexpr size_t kGap = 2;
  std::vector<size_t> widths(alignment_.size());
  for (const auto& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], width_of(row[i]));
  }
  size_t others = kGap;
  for (size_t i = 1; i < widths.size(); ++i) others += kGap + widths[i];
  widths[0] = std::min(widths[0], std::max(kLineWidth - std::min(others, kLineWidth), width_of(rows_[0][0])));
  for (const auto& row : rows_) {
    const bool overflows = width_of(row[0]) > widths[0];
    if (overflows) print_line("  " + row[0]);
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = i == 0 && overflows ? "" : row[i];
      const std::string padding(widths[i] - width_of(cell), ' ');
      line.append(kGap, ' ').append(alignment_[i] == 'r' ? padding + cell : cell + padding);
    }
    print_line(line);
  }
}

void Table::print_markdown() const {
  for (const auto& row : rows_) {
    std::string line = "|";
    for (const std::string& cell : row) line += " " + markdown_escaped(cell) + " |";
    print_line(line);
    if (&row != rows_.data()) continue;
    line = "|";
    for (const char side : alignment_) line += side == 'r' ? "---:|" : "---|";
    print_line(line);
  }
}

}  // namespace pt2
