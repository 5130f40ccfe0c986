#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace pt2kit {

/// A device as PyTorch names it. Saved devices may be of any type; users choose among cpu and cuda.
struct Device {
  std::string type = "cpu";
  int index = -1;  // The index is -1 when none was given.

  bool is_cpu() const { return type == "cpu"; }
  bool is_cuda() const { return type == "cuda"; }
  bool is_meta() const { return type == "meta"; }
  /// The index that counts: cpu and meta ignore theirs, and a bare type means 0.
  int ordinal() const { return is_cpu() || is_meta() || index < 0 ? 0 : index; }
  std::string text() const;

  bool operator==(const Device& other) const { return type == other.type && ordinal() == other.ordinal(); }
};

/// Reads "cpu", "meta", "cuda", "cuda:1", "cuda1" and PyTorch's other device types.
std::optional<Device> parse_device(std::string_view text);

/// Reads a device that weights can be put on, or fails.
Device parse_target_device(std::string_view text);

}  // namespace pt2kit
