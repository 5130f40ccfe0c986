#include "formats/checkpoint/xor_delta.h"

#include <xxhash.h>
#include <zlib.h>
#include <zstd.h>
#include "formats/io/buffer.h"
#include "formats/support/text.h"

namespace pt2kit {

void detect_xor_delta(const Json& index_metadata, TensorSet& set) {
  if (member_or_null(index_metadata, "delta_encoding").is_null()) return;
  const auto known = [&](const char* key, std::string_view values) {
    const std::string& value = to_text(index_metadata.at(key));
    if (!is_word_of(values, value))
      fail_invalid("its {} is {}, and pt2kit reads only: {}", key, printable(value), values);
    return value;
  };
  known("delta_encoding", "xor");
  known("compression_format", "zstd");
  set.metadata[kXorKey] = known("checksum_format", "xxh3-128 adler32");
  for (const auto& [theirs, ours] : {std::pair("version", kVersionKey), std::pair("base_version", kBaseVersionKey)}) {
    const Json& version = member_or_null(index_metadata, theirs);
    if (!version.is_null()) set.metadata[ours] = version.is_string() ? to_text(version) : dump_json(version);
  }
}

struct XorStream::State {
  Tensor frame;
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context{ZSTD_createDCtx(), ZSTD_freeDCtx};
  int64_t taken = 0;
  std::string block = {};
  ZSTD_inBuffer input = {};
};

XorStream::XorStream(Tensor frame) : state_(std::make_unique<State>(State{std::move(frame)})) {
  if (!state_->context) throw std::bad_alloc();
}

XorStream::~XorStream() = default;

bool XorStream::apply(ByteSpan values) {
  auto& [frame, context, taken, block, input] = *state_;
  const Buffer mask(values.size());
  ZSTD_outBuffer output{mask.data(), mask.size(), 0};
  while (output.pos < output.size) {
    if (input.pos == input.size) {
      const int64_t count = std::min<int64_t>(frame.count() - taken, 128 << 10);
      block = frame.read_string({std::exchange(taken, taken + count), count});
      input = {block.data(), block.size(), 0};
    }
    const size_t before = output.pos;
    const size_t status = ZSTD_decompressStream(context.get(), &output, &input);
    if (ZSTD_isError(status) != 0) fail_damaged("it does not decompress: {}", ZSTD_getErrorName(status));
    if (input.size == 0 && output.pos == before) return false;
  }
  std::transform(values.begin(), values.end(), mask.data(), values.begin(), std::bit_xor<>());
  return true;
}

bool XorStream::is_at_end() {
  std::byte more{};
  return !apply({&more, 1});
}

struct XorChecksum::State {
  std::unique_ptr<XXH3_state_t, XXH_errorcode (*)(XXH3_state_t*)> xxh3{nullptr, XXH3_freeState};
  uLong adler = 1;
};

XorChecksum::XorChecksum(const TensorSet& delta) : state_(std::make_unique<State>()) {
  if (delta.metadata.at(kXorKey) == "adler32") return;
  state_->xxh3.reset(XXH3_createState());
  if (!state_->xxh3) throw std::bad_alloc();
  XXH3_128bits_reset(state_->xxh3.get());
}

XorChecksum::~XorChecksum() = default;

void XorChecksum::add(ConstByteSpan bytes) {
  if (state_->xxh3) {
    XXH3_128bits_update(state_->xxh3.get(), bytes.data(), bytes.size());
  } else {
    state_->adler = adler32_z(state_->adler, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
  }
}

std::string XorChecksum::text() const {
  if (!state_->xxh3) return fmt::format("{:08x}", state_->adler);
  const XXH128_hash_t hash = XXH3_128bits_digest(state_->xxh3.get());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace pt2kit
