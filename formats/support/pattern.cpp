#include "formats/support/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include "formats/support/limits.h"

namespace pt2kit {
namespace {

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

std::string explain(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

}  // namespace

/// The matches of a pattern in one subject, in turn.
class Pattern::Search {
 public:
  Search(const Pattern& pattern, std::string_view subject)
      : pattern_(pattern),
        subject_(subject),
        match_(pcre2_match_data_create_from_pattern(pattern.code_.get(), nullptr), pcre2_match_data_free) {
    if (!match_) throw std::bad_alloc();
  }

  bool find_next(uint32_t options = 0) {
    const bool follows_empty_match = groups_ > 0 && group(0).empty();
    previous_end_ = groups_ > 0 ? pcre2_get_ovector_pointer(match_.get())[1] : 0;
    groups_ =
        pcre2_match(pattern_.code_.get(), reinterpret_cast<PCRE2_SPTR>(subject_.data()), subject_.size(), previous_end_,
                    options | (follows_empty_match ? PCRE2_NOTEMPTY_ATSTART : 0), match_.get(), nullptr);
    if (groups_ == PCRE2_ERROR_NOMEMORY) throw std::bad_alloc();
    if (groups_ < PCRE2_ERROR_NOMATCH) {
      fail_invalid("the pattern '{}' backtracks past the limit of {} steps on {}; simplify it",
                   printable(pattern_.text_), limits::kPatternSteps, printable(subject_));
    }
    return groups_ > 0;
  }

  std::string_view group(int index) const {
    const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match_.get()) + 2 * std::min(index, groups_ - 1);
    return index >= groups_ || ends[0] > ends[1] || ends[0] == PCRE2_UNSET
               ? std::string_view()
               : subject_.substr(ends[0], ends[1] - ends[0]);
  }
  int group_count() const { return groups_; }
  /// The text from the previous match to this match, or to the end.
  std::string_view skipped() const {
    return subject_.substr(previous_end_,
                           (groups_ > 0 ? pcre2_get_startchar(match_.get()) : subject_.size()) - previous_end_);
  }

  std::string expand(std::string_view replacement) const {
    std::string out;
    for (size_t i = 0; i < replacement.size(); ++i) {
      const auto following = [&] { return i + 1 < replacement.size() ? replacement[i + 1] : '\0'; };
      if ((replacement[i] == '$' || replacement[i] == '\\') && is_digit(following())) {
        int index = replacement[++i] - '0';
        if (is_digit(following())) index = index * 10 + (replacement[++i] - '0');
        out += group(index);
      } else if (replacement[i] == '$' && std::string_view("$&`'").find(following()) != std::string_view::npos) {
        const char what = replacement[++i];
        const std::string_view rest = subject_.substr(pcre2_get_ovector_pointer(match_.get())[1]);
        out += what == '$' ? "$" : what == '&' ? group(0) : what == '`' ? skipped() : rest;
      } else {
        out += replacement[i];
      }
    }
    return out;
  }

 private:
  const Pattern& pattern_;
  std::string_view subject_;
  std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match_;
  int groups_ = 0;
  size_t previous_end_ = 0;
};

Pattern::Pattern(std::string text, Failure malformed) : text_(std::move(text)) {
  constexpr uint32_t kAsEcmascript =
      PCRE2_ALT_BSUX | PCRE2_ALLOW_EMPTY_CLASS | PCRE2_MATCH_UNSET_BACKREF | PCRE2_DOLLAR_ENDONLY;
  if (text_.size() > limits::kNameBytes)
    fail_invalid("a pattern is longer than the limit of {} bytes", limits::kNameBytes);
  // The empty group ends the settings, so that the text cannot raise the limit.
  const std::string limited = fmt::format("(*LIMIT_MATCH={})(?:){}", limits::kPatternSteps, text_);
  const std::unique_ptr<pcre2_compile_context, void (*)(pcre2_compile_context*)> context(
      pcre2_compile_context_create(nullptr), pcre2_compile_context_free);
  if (!context) throw std::bad_alloc();
  pcre2_set_compile_extra_options(context.get(), PCRE2_EXTRA_BAD_ESCAPE_IS_LITERAL);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(limited.data()), limited.size(), kAsEcmascript, &error,
                            &offset, context.get()),
              pcre2_code_free);
  if (error == PCRE2_ERROR_HEAP_FAILED) throw std::bad_alloc();
  if (!code_) malformed("'{}' is not a regular expression: {}", printable(text_), explain(error));
}

bool Pattern::matches_whole(std::string_view subject) const {
  return Search(*this, subject).find_next(PCRE2_ANCHORED | PCRE2_ENDANCHORED);
}

bool Pattern::occurs_in(std::string_view subject) const { return Search(*this, subject).find_next(); }

std::vector<std::string_view> Pattern::groups_in(std::string_view subject) const {
  Search search(*this, subject);
  std::vector<std::string_view> groups;
  search.find_next();
  for (int index = 0; index < search.group_count(); ++index) groups.push_back(search.group(index));
  return groups;
}

std::string Pattern::replace(std::string_view subject, std::string_view replacement) const {
  Search search(*this, subject);
  std::string out;
  while (search.find_next()) out.append(search.skipped()).append(search.expand(replacement));
  return out.append(search.skipped());
}

}  // namespace pt2kit
