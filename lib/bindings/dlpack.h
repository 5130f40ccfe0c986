#pragma once

// The structs of DLPack 1.1. Distributions still ship 0.6, which has neither versioned tensors nor float8.

#include "pt2kit/lent_tensors.h"
#include "pt2kit/resident_model.h"

struct DLTensor {
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t ndim;
  uint8_t type_code;
  uint8_t bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct DLManagedTensor {
  DLTensor dl_tensor;
  void* manager_ctx;
  void (*deleter)(DLManagedTensor*);
};

struct DLManagedTensorVersioned {
  uint32_t major;
  uint32_t minor;
  void* manager_ctx;
  void (*deleter)(DLManagedTensorVersioned*);
  uint64_t flags;
  DLTensor dl_tensor;
};

namespace pt2kit {

/// The device type and index.
std::pair<int32_t, int32_t> dlpack_device(const ResidentTensor& tensor);
TensorView view_of(const std::string& name, const DLTensor& tensor);
DLManagedTensor* export_unversioned(const ResidentTensor& tensor);
DLManagedTensorVersioned* export_versioned(const ResidentTensor& tensor);

}  // namespace pt2kit
