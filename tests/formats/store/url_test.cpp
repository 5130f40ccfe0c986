#include "formats/store/url.h"
#include <arpa/inet.h>
#include "formats/store/aws_signature.h"
#include "formats/support/clock.h"
#include "tests/support/check.h"
#include "tests/support/settings.h"

namespace pt2kit::test {
namespace {

bool is_metadata(const char* text) {
  sockaddr_in narrow{.sin_family = AF_INET};
  sockaddr_in6 wide{.sin6_family = AF_INET6};
  if (inet_pton(AF_INET, text, &narrow.sin_addr) == 1)
    return is_metadata_address(reinterpret_cast<const sockaddr&>(narrow));
  REQUIRE(inet_pton(AF_INET6, text, &wide.sin6_addr) == 1);
  return is_metadata_address(reinterpret_cast<const sockaddr&>(wide));
}

// No socket is opened here.
TEST_CASE("the addresses of instance metadata are known in every spelling") {
  for (const char* text : {"169.254.169.254", "169.254.170.2", "::ffff:169.254.169.254", "fd00:ec2::254",
                           "fd20:ce::254", "fe80::a9fe:a9fe", "100.100.100.200"})
    CHECK_MESSAGE(is_metadata(text), text);
  for (const char* text :
       {"127.0.0.1", "169.253.0.1", "10.169.254.1", "::1", "fd00:ec3::1", "::ffff:10.0.0.1", "100.100.100.201"})
    CHECK_MESSAGE(!is_metadata(text), text);
}

TEST_CASE("a URL that names a metadata host is known without a lookup") {
  for (const char* url : {"http://169.254.169.254/a", "http://u:p@2852039166:80", "//[fd00:ec2::254]/",
                          "http://Metadata.Google.Internal./"})
    CHECK_MESSAGE(names_metadata_host(url), url);
  for (const char* url : {"http://127.0.0.1/169.254.169.254", "/metadata", "https://metadata.example/", ""})
    CHECK_MESSAGE(!names_metadata_host(url), url);
}

TEST_CASE("a request is signed as the example in Amazon's documentation is") {
  const HttpRequest request{.name = "", .url = "https://examplebucket.s3.amazonaws.com/?max-keys=2&prefix=J"};
  const AwsCredentials example{"AKIAIOSFODNN7EXAMPLE", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"};
  check_mentions(signature_headers(request, example, "us-east-1", 1'369'353'600'000).back(),
                 "Signature=34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7");
}

// No socket is opened here.
TEST_CASE("a container's credentials are asked of its own agent alone") {
  const auto request_for = [](const char* relative, const char* full) {
    const Settings variables(
        {{"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", relative}, {"AWS_CONTAINER_CREDENTIALS_FULL_URI", full}});
    return container_credentials_request();
  };
  CHECK_FALSE(request_for("", ""));
  CHECK(request_for("/v2/credentials/7", "http://localhost").value_or(HttpRequest()).url ==
        "http://169.254.170.2/v2/credentials/7");
  for (const char* url : {"http://169.254.170.23/v1/credentials", "http://[fd00:ec2::23]/v1", "http://127.0.0.1:9/a"})
    CHECK_MESSAGE(request_for("", url).value_or(HttpRequest()).is_to_local_agent, url);
  CHECK_FALSE(request_for("", "https://169.254.169.254/latest")
                  .value_or(HttpRequest{.is_to_local_agent = true})
                  .is_to_local_agent);
  for (const char* url :
       {"http://169.254.169.254/latest", "http://127.0.0.1.example/", "http://169.254.170.2@example/"})
    CHECK_FAILS_AS(request_for("", url), usage, "must name loopback");
  CHECK_FAILS_AS(request_for("54/latest", ""), usage, "must begin with a slash");
}

TEST_CASE("a URL with an empty server is refused, and its path is not taken for one") {
  CHECK_FAILS_AS(Url::parse("http:///models/x"), usage, "names no server");
}

TEST_CASE("a location is shown without its secrets") {
  CHECK(shown_location("https://me:p%40ss@host:8443/a/b@v?token=1#part") == "https://host:8443/a/b@v");
  CHECK(shown_location("http://me:secret@host?sig=/x") == "http://host");
  CHECK(shown_location("http://me:pa/s?s@host/a") == "http://...");
  CHECK(shown_location("http://[::1]/a@v") == "http://[::1]/a@v");
  CHECK(shown_location("s3://bucket/what?#") == "s3://bucket/what?#");
  CHECK(shown_location("runs/a://b?c") == "runs/a://b?c");
}

TEST_CASE("percent escapes") {
  CHECK(percent_encoded("run 7/α+β=1~", "/") == "run%207/%CE%B1%2B%CE%B2%3D1~");
  CHECK(percent_decoded("%CE%b1+100%%4") == "α+100%%4");
}

TEST_CASE("times are those of date(1)") {
  CHECK(time_text(1'798'511'810'007) == "2026-12-29T02:36:50.007Z");
  CHECK(parse_time("2026-12-29T02:36:50.007Z") == 1'798'511'810'007);
  CHECK(parse_time("2026-12-29T04:06:50.007999+01:30") == 1'798'511'810'007);
  CHECK_FALSE(parse_time("2026-12-29"));
}

}  // namespace
}  // namespace pt2kit::test
