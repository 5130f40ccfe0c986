#pragma once

#include "formats/tensor/tensor.h"
#include "lib/sink/part_writer.h"

namespace pt2kit {

/// A tensor to write, cast to `dtype`.
struct OutputTensor {
  std::string name;
  Tensor values;
  DType dtype = DType::uint8;
  std::unique_ptr<Outcome> outcome = std::make_unique<Outcome>();
  std::string source_name = {};

  uint64_t byte_count() const { return bytes_of(values.count(), dtype); }
};

/// Takes out the tensors that are aliases of earlier ones, and returns {dropped name: kept name}, as safetensors
/// records ties.
std::map<std::string, std::string> drop_tied(std::vector<OutputTensor>& tensors);

/// Writes a safetensors file and returns its size.
uint64_t write_safetensors(const OutputFile& file, std::span<const OutputTensor> tensors,
                           std::map<std::string, std::string> metadata, Job& job);

}  // namespace pt2kit
