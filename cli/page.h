#pragma once

#include "cli/output.h"

namespace pt2 {

/// Lines and tables, for a terminal or as Markdown.
class Page {
 public:
  explicit Page(bool markdown) : markdown_(markdown) {}

  void text(const std::string& line) const {
    if (markdown_) {
      print_line("- " + markdown_escaped(line));
    } else {
      print_wrapped("", line);
    }
  }
  /// Prints a verdict, which Markdown sets in bold.
  void headline(const std::string& line) const {
    if (!markdown_) return print_wrapped("", line);
    print_line("**" + markdown_escaped(line) + "**");
    print_line();
  }
  void table(const Table& table) const {
    print_line();
    if (markdown_) {
      table.print_markdown();
    } else {
      table.print();
    }
    print_line();
  }

 private:
  bool markdown_;
};

}  // namespace pt2
