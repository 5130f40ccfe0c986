#pragma once

// The C interface between libpt2kit and its libtorch plug-in. The two are built apart, often by different compilers.
// A function that fails returns null or false, and `last_error` then says why.

#include <cstddef>
#include <cstdint>

extern "C" {

constexpr uint32_t kForwardApiVersion = 2;

struct ForwardTensor {
  const char* name;
  void* data;
  int32_t dtype;  // The export schema's code. 0 marks a pickled custom object, of shape[0] bytes.
  int32_t gpu;    // -1 for the host.
  size_t rank;
  const int64_t* shape;
  const int64_t* strides;
};

struct ForwardTensors {
  const ForwardTensor* items;
  size_t count;
};

/// One call of a module in two models. The model itself is the module "".
struct ForwardComparison {
  const char* module;
  double error;  // The largest relative L2 error of the call's outputs.
  /// If this is the first call past the tolerance, the module at fault. Otherwise null.
  const char* culprit;
};

/// Where the NaN or the infinity of an output began.
struct ForwardFault {
  size_t output;
  bool is_mask;  // The graph wrote this infinity on purpose.
  // The node is empty if the output is itself an input or a weight.
  const char* node;
  const char* target;
  const char* module;
  const char* source;  // The input or the weight that brought the value in, if any did.
};

struct ForwardModel;
struct ForwardResult;

struct ForwardApi {
  uint32_t version;
  const char* (*last_error)();
  bool (*load_library)(const char* path);
  bool (*set_threads)(int32_t threads);

  /// Runs on the weights' own memory, which must outlive the model.
  ForwardModel* (*open_program)(const char* json, size_t size, ForwardTensors weights);
  ForwardModel* (*open_package)(const char* path, const char* model, int32_t gpu, int32_t runners);
  void (*close)(ForwardModel* model);

  /// Copies row-major host tensors, each to the device that its `gpu` names and into the layout of its `strides`.
  bool (*set_inputs)(ForwardModel* model, ForwardTensors inputs);
  /// Runs the model, and returns once every device has finished. Threads may call it at once.
  ForwardResult* (*run)(ForwardModel* model);
  /// Shows each output as a row-major host tensor.
  bool (*visit)(ForwardResult* result, void (*visitor)(void* context, const ForwardTensor* output), void* context);
  void (*release)(ForwardResult* result);
  /// Runs once, and reports each node.
  bool (*profile)(ForwardModel* model,
                  void (*visitor)(void* context, const char* target, const char* module, double seconds),
                  void* context);

  /// Runs both models once, side by side, and reports each call of a module that both make. Returns the result of
  /// `model`.
  ForwardResult* (*compare)(ForwardModel* model, ForwardModel* reference, double tolerance,
                            void (*visitor)(void* context, const ForwardComparison* call), void* context);
  /// Runs a program once, and reports each output that is not finite or ranks such values, earliest fault first.
  bool (*trace)(ForwardModel* model, void (*visitor)(void* context, const ForwardFault* fault), void* context);

  /// These copy weights into a package's inactive constant buffer, and make that buffer the active one.
  bool (*stage_constants)(ForwardModel* model, ForwardTensors weights);
  bool (*swap_constants)(ForwardModel* model);

  const char* torch_version;  // The version of PyTorch's headers, such as "2.14.1".
};

__attribute__((visibility("default"))) const ForwardApi* pt2kit_forward_api();
}
