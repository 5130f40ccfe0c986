#pragma once

#include <fmt/format.h>
#include <string>
#include <vector>

namespace pt2kit {

/// Markup. Any other text is escaped on its way in, so a name from a file stays text.
class Html {
 public:
  template <typename... Args>
  Html& add(const char* markup, const Args&... args) {
    text_ += fmt::format(fmt::runtime(markup), safe(args)...);
    return *this;
  }

  const std::string& text() const { return text_; }

 private:
  static std::string escaped(std::string_view text);

  template <typename Value>
  static auto safe(const Value& value) {
    if constexpr (std::is_same_v<Value, Html>) {
      return std::string_view(value.text_);
    } else if constexpr (std::is_arithmetic_v<Value>) {
      return value;
    } else {
      return escaped(value);
    }
  }

  std::string text_;
};

/// A page that leads with its verdict.
class HtmlPage {
 public:
  enum class Tone : uint8_t { neutral, good, bad };

  HtmlPage(std::string title, const std::string& verdict, Tone tone);

  /// Adds remarks. Only the first few of many are shown.
  void remarks(const std::vector<std::string>& lines);
  void section(const std::string& heading, const std::string& caption, const Html& content);
  std::string finish() const;

 private:
  std::string title_;
  Html body_;
};

/// The first row is the header. All columns but the first hold figures.
Html html_table(const std::vector<std::vector<std::string>>& rows);

/// Three digits, or a word for what is not finite.
std::string figure_text(double value);

}  // namespace pt2kit
