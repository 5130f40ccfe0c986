#include "lib/page/html.h"

#include <cmath>

#include "lib/text/figure_text.h"
#include "pt2kit/error.h"

namespace pt2kit {
namespace {

constexpr const char* kStyle = R"(
:root {{ color-scheme: light dark; --paper: #fff; --ink: #1c2128; --faint: #59636e; --rule: #d6dbe1; --none: #eef0f3;
  --bar: #aab4c0; --mark: #1f66c1; --bad: #c4222e; --good: #1a7f37;
  --h0: #dbe9f9; --h1: #b3d0f2; --h2: #82b2e8; --h3: #4f8fd9; --h4: #2468b8; --h5: #0d3f80; }}
@media (prefers-color-scheme: dark) {{ :root {{ --paper: #11151b; --ink: #e4e9ef; --faint: #9aa4b0; --rule: #343b45;
  --none: #1e242c; --bar: #56606c; --mark: #6cb0ff; --bad: #ff6b6b; --good: #4cc46a;
  --h0: #1a3454; --h1: #20497c; --h2: #2b66ad; --h3: #468bdb; --h4: #80b8f5; --h5: #cfe6ff; }} }}
body {{ background: var(--paper); color: var(--ink); font: 15px/1.45 system-ui, sans-serif; max-width: 920px;
  margin: 24px auto; padding: 0 16px; overflow-wrap: anywhere; }}
h1 {{ font-size: 22px; margin: 2px 0 8px; }}
h2 {{ font-size: 16px; margin: 26px 0 0; }}
p {{ color: var(--faint); margin: 0 0 8px; }}
ul {{ margin: 0; padding-left: 20px; }}
h1.good {{ color: var(--good); }}
h1.bad {{ color: var(--bad); }}
table {{ border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }}
th, td {{ border-bottom: 1px solid var(--rule); padding: 3px 0 3px 16px; text-align: right; white-space: nowrap; }}
th {{ color: var(--faint); font-weight: normal; }}
th:first-child, td:first-child {{ padding-left: 0; text-align: left; white-space: normal; }}
svg {{ display: block; width: 100%; height: auto; }}
.several {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(270px, 1fr)); gap: 14px; }}
text {{ fill: var(--ink); font-size: 12px; }}
text.name {{ font-family: ui-monospace, monospace; }}
text.faint {{ fill: var(--faint); }}
.end {{ text-anchor: end; }}
.middle {{ text-anchor: middle; }}
line {{ stroke: var(--rule); }}
line.limit {{ stroke: var(--ink); stroke-dasharray: 4 3; }}
svg .none {{ fill: var(--none); }}
svg .bar {{ fill: var(--bar); }}
svg .mark {{ fill: var(--mark); }}
svg .bad {{ fill: var(--bad); }}
.h0 {{ fill: var(--h0); }} .h1 {{ fill: var(--h1); }} .h2 {{ fill: var(--h2); }}
.h3 {{ fill: var(--h3); }} .h4 {{ fill: var(--h4); }} .h5 {{ fill: var(--h5); }}
)";

}  // namespace

std::string Html::escaped(std::string_view text) {
  std::string out;
  for (const char c : printable(text)) {
    const std::string_view entity = c == '<'    ? "&lt;"
                                    : c == '>'  ? "&gt;"
                                    : c == '&'  ? "&amp;"
                                    : c == '"'  ? "&quot;"
                                    : c == '\'' ? "&#39;"
                                                : "";
    out += entity.empty() ? std::string_view(&c, 1) : entity;
  }
  return out;
}

HtmlPage::HtmlPage(std::string title, const std::string& verdict, Tone tone) : title_(std::move(title)) {
  body_.add("<p>{}</p>\n<h1 class='{}'>{}</h1>\n", title_,
            tone == Tone::good  ? "good"
            : tone == Tone::bad ? "bad"
                                : "",
            verdict);
}

void HtmlPage::remarks(const std::vector<std::string>& lines) {
  constexpr size_t kMostRemarks = 6;
  if (lines.empty()) return;
  body_.add("<ul>");
  for (size_t i = 0; i < std::min(lines.size(), kMostRemarks); ++i) body_.add("<li>{}</li>\n", lines[i]);
  if (lines.size() > kMostRemarks) body_.add("<li>and {} more</li>", count_text(lines.size() - kMostRemarks));
  body_.add("</ul>\n");
}

void HtmlPage::section(const std::string& heading, const std::string& caption, const Html& content) {
  if (!content.text().empty()) body_.add("<h2>{}</h2>\n<p>{}</p>\n{}\n", heading, caption, content);
}

std::string HtmlPage::finish() const {
  return Html()
      .add(
          "<!doctype html>\n<html lang='en'>\n<head>\n<meta charset='utf-8'>\n"
          "<meta name='viewport' content='width=device-width, initial-scale=1'>\n"
          "<meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
          "<title>{}</title>\n<style>{}</style>\n</head>\n<body>\n{}</body>\n</html>\n",
          title_, Html().add(kStyle), body_)
      .text();
}

Html html_table(const std::vector<std::vector<std::string>>& rows) {
  Html table;
  if (rows.size() < 2) return table;
  table.add("<table>\n");
  for (const auto& row : rows) {
    table.add("<tr>");
    for (const std::string& cell : row) table.add(&row == rows.data() ? "<th>{}</th>" : "<td>{}</td>", cell);
    table.add("</tr>\n");
  }
  return table.add("</table>");
}

std::string figure_text(double value) {
  return std::isnan(value) ? "NaN" : std::isinf(value) ? "infinite" : fmt::format("{:.3g}", value);
}

}  // namespace pt2kit
