#include "formats/io/sha256.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <algorithm>
#include <array>
#include <new>
#include "formats/io/buffer.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

class Sha256 {
 public:
  Sha256() { check(context_ ? EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) : 0); }
  void add(ConstByteSpan data) { check(EVP_DigestUpdate(context_.get(), data.data(), data.size())); }

  std::string finish() {
    std::array<unsigned char, 32> digest{};
    check(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr));
    return fmt::format("{:02x}", fmt::join(digest, ""));
  }

 private:
  static void check(int status) {
    if (status != 1) throw std::bad_alloc();
  }

  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), &EVP_MD_CTX_free};
};

}  // namespace

std::string sha256_of(ConstByteSpan data) {
  Sha256 hash;
  hash.add(data);
  return hash.finish();
}

std::string sha256_of(const ByteSource& bytes) {
  Sha256 hash;
  const Buffer block(256 << 10);
  for (uint64_t at = 0; at < bytes.size(); at += block.size()) {
    const ByteSpan part = block.span().first(std::min<uint64_t>(block.size(), bytes.size() - at));
    bytes.read(at, part);
    hash.add(part);
  }
  return hash.finish();
}

}  // namespace pt2kit
