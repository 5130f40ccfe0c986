#include "formats/io/json_stream.h"

#include "formats/io/crc.h"
#include "formats/io/json.h"
#include "tests/support/check.h"

namespace pt2kit::test {
namespace {

Json random_document(Random& random, int depth) {
  const std::vector<Json> scalars = {nullptr, true,       false,          -12345678901234,     1.5e-300,
                                     "",      "a\"b\\\n", "\U0001F600 é", std::string(70, 'x')};
  const int64_t kind = pick(random, 0, depth < 4 ? 2 : 0);
  if (kind == 0) return scalars[random() % scalars.size()];
  Json json = kind == 1 ? Json::array() : Json::object();
  for (int64_t i = pick(random, 0, 4); i > 0; --i)
    (kind == 1 ? json.emplace_back() : json[fmt::format("k\t{}", i)]) = random_document(random, depth + 1);
  return json;
}

/// Builds the next value, and takes each part of it whole or piece by piece, by chance.
Json walk(JsonStream& stream, Random& random, const std::string& text) {
  const char first = stream.peek();
  Json json = first == '[' ? Json::array() : Json::object();
  if (random() % 4 == 0 || (first != '[' && first != '{' && first != '"')) {
    const uint64_t offset = stream.offset();
    const std::string_view raw = stream.raw();
    CHECK(raw == text.substr(offset, raw.size()));
    return Json::parse(raw);
  }
  if (first == '"') return stream.text();
  if (first == '[') stream.items([&] { json.push_back(walk(stream, random, text)); });
  if (first == '{') {
    stream.members([&](std::string_view key) {
      Json& member = json[std::string(key)];
      member = walk(stream, random, text);
    });
  }
  return json;
}

void read_text(const std::string& text, const std::function<void(JsonStream&)>& read,
               std::optional<uint32_t> crc = {}) {
  JsonStream::read(*memory_bytes("doc", text), crc, read);
}

void skip(JsonStream& stream) { stream.raw(); }

TEST_CASE("a stream reads what nlohmann reads and refuses what it refuses, wherever the window ends") {
  Random random(21);
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string text = random_document(random, 0).dump(static_cast<int>(pick(random, -1, 2)), ' ', random() % 2 == 0);
    // Half of a surrogate pair is text to Python and to the stream, but not to nlohmann.
    if (round % 2 == 1 && text.find("\\ud83d") == std::string::npos)
      text.erase(random() % text.size(), 1 + random() % 2);
    INFO(text);
    const Json expected = Json::parse(text, nullptr, false);
    Json found;
    const std::string error = error_of([&] {
      JsonStream::read(
          *memory_bytes("doc", text), crc_of(as_bytes(text)),
          [&](JsonStream& stream) { found = walk(stream, random, text); }, 4 + random() % 60);
    });
    refused += expected.is_discarded() ? 1 : 0;
    CHECK((error == "no error" ? found.dump() : "refused") == (expected.is_discarded() ? "refused" : expected.dump()));
  }
  CHECK(refused > 500);
}

TEST_CASE("a stream refuses each control character in a string, at any alignment") {
  for (char control = 0; control < ' '; ++control) {
    for (size_t before = 0; before < 40; ++before) {
      const std::string text = '"' + std::string(before, 'x') + control + std::string(40, 'x') + '"';
      CHECK(error_of([&] { read_text(text, [](JsonStream& stream) { stream.raw(); }); }) != "no error");
    }
  }
}

TEST_CASE("a stream takes Python's words and a byte order mark, and names each cause that it refuses for") {
  std::string raw;
  read_text("\xef\xbb\xbf [NaN, -Infinity]\r\n", [&](JsonStream& stream) { raw = stream.raw(); });
  CHECK(raw == "[NaN, -Infinity]");
  const auto pick_a = [](JsonStream& stream) { stream.fields({"a"}, {"b"}, [&](std::string_view) { stream.text(); }); };
  read_text(R"({"c": 1, "c": [], "a": ""})", pick_a);
  CHECK_FAILS_AS(read_text(R"({"b": ""})", pick_a), invalid, "doc: unexpected content: key 'a' not found");
  CHECK_FAILS_AS(read_text(R"({"a": "", "b": "", "b": ""})", pick_a), invalid, "'b' appears twice");
  CHECK_FAILS_AS(read_text(R"({"a": 12})", pick_a), invalid, "expected a string at byte 6, found 12");
  CHECK_FAILS_AS(read_text(std::string("\xff\xfe{\0", 4), skip), invalid, "UTF-16");
  CHECK_FAILS_AS(read_text(std::string(201, '['), skip), invalid, "limit of 200");
  CHECK_FAILS_AS(read_text(std::string("[1]\0", 4), skip), invalid, "expected the end");
  CHECK_FAILS_AS(read_text("[1]", skip, 5), damaged, "CRC");
  CHECK_FAILS_AS(read_text("[1!", skip, 5), damaged, "CRC");
}

}  // namespace
}  // namespace pt2kit::test
