#pragma once

#include <cstdint>

// Constants from PKWARE's APPNOTE, shared by the reader and the writer.
namespace pt2kit::zip_format {

constexpr uint32_t kLocalSignature = 0x04034b50;
constexpr uint32_t kDescriptorSignature = 0x08074b50;
constexpr uint32_t kRecordSignature = 0x02014b50;
constexpr uint32_t kEndSignature = 0x06054b50;
constexpr uint32_t kEnd64Signature = 0x06064b50;
constexpr uint32_t kLocator64Signature = 0x07064b50;

constexpr uint64_t kLocalBytes = 30;
constexpr uint64_t kRecordBytes = 46;
constexpr uint64_t kEndBytes = 22;
constexpr uint64_t kEnd64Bytes = 56;
constexpr uint64_t kLocator64Bytes = 20;
constexpr uint64_t kLocalCrcOffset = 14;
constexpr uint64_t kRecordCrcOffset = 16;

constexpr uint16_t kZip64Extra = 1;
constexpr uint32_t kSeeZip64 = 0xffffffff;
constexpr uint16_t kEncryptedFlag = 1;
constexpr uint16_t kDescriptorFlag = 8;
constexpr uint16_t kUtf8Flag = 0x800;

/// This value replaces the end signature while an in-place update runs, so that no loader accepts the file. It differs
/// in one byte, so that a write of it cannot be torn.
constexpr uint32_t kSpoiledEndSignature = 0x4a054b50;

}  // namespace pt2kit::zip_format
