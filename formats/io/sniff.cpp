#include "formats/io/sniff.h"

#include <algorithm>

#include "formats/support/fail.h"

namespace pt2kit {
namespace {

std::string_view guess_kind(std::string_view start) {
  if (start.empty()) return "it is empty";
  if (start.starts_with("version https://git-lfs"))
    return "it is a Git LFS pointer; run 'git lfs pull' to fetch the real file";
  if (start.starts_with("/annex/objects/"))
    return "it is a git-annex pointer; run 'git annex get' to fetch the real file";
  if (start.starts_with('<')) return "it is HTML or XML, perhaps the error page of a failed download";
  if (start.starts_with("\x1f\x8b")) return "it is compressed with gzip; unpack it first";
  if (start.starts_with("\x28\xb5\x2f\xfd")) return "it is compressed with zstd; unpack it first";
  if (start.starts_with("GGUF")) return "it is a GGUF file";
  if (start.starts_with("\x89HDF")) return "it is an HDF5 file";
  if (start.starts_with("\x93NUMPY")) return "it is a NumPy array";
  if (start.starts_with("\177ELF")) return "it is a program or a library";
  if (start.starts_with("PK")) return "it is a zip of something else";
  if (looks_like_json(start)) return "it is JSON";
  if (start.starts_with("```")) return "it begins with a Markdown fence; keep only the JSON inside";
  if (start.starts_with("//") || start.starts_with("/*") || start.starts_with("# "))
    return "it begins with a comment, which JSON does not allow";
  if (start.size() > 8 && start[8] == '{' && start[7] == '\0') return "it is a safetensors file";
  if (start.starts_with('\x80')) return "it is a pickle";
  if (start.find_first_not_of('\0') == std::string_view::npos)
    return "it begins with zeros, as an unfinished download may";
  return "its content is of no kind that pt2kit knows";
}

}  // namespace

std::string file_start(const ByteSource& file) { return file.read_string(0, std::min<uint64_t>(file.size(), 256)); }

bool looks_like_json(std::string_view start) {
  const size_t first = start.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  const bool has_length_prefix = start.size() > 8 && start[8] == '{' && start[7] == '\0' && start[6] == '\0';
  return !has_length_prefix && first != std::string_view::npos &&
         (start[first] == '{' || start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff"));
}

size_t json_start(std::string_view text) {
  constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff") ||
      text.substr(0, 2).find('\0') != std::string_view::npos)
    fail_invalid("not valid JSON: it looks like UTF-16; save it as UTF-8");
  return text.starts_with(kUtf8Mark) ? kUtf8Mark.size() : 0;
}

void fail_wrong_kind(const ByteSource& file, std::string_view expected) {
  fail_invalid("{} is not {}: {}", file.name(), expected, guess_kind(file_start(file)));
}

}  // namespace pt2kit
