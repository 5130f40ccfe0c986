#include "gpu/kernels/kernel.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include <algorithm>

namespace pt2kit {

const HashSecret& hash_secret() {
  static const HashSecret secret = [] {
    HashSecret standard{};
    XXH3_generateSecret_fromSeed(&standard, 0);
    return standard;
  }();
  return secret;
}

bool has_cast_kernel(DType from, DType to) {
  return from != to && std::ranges::count(kDeviceCastDTypes, from) + std::ranges::count(kDeviceCastDTypes, to) == 2;
}

GpuTask cast_kernel(DType from, DType to, const CastArguments& arguments) {
  return [&]<size_t... kPairs>(std::index_sequence<kPairs...>) {
    GpuTask kernel;
    const auto consider = [&]<DType kFrom, DType kTo>(const CastKernel<kFrom, kTo>& body) {
      if (kFrom == from && kTo == to) kernel = body;
    };
    (consider(CastKernel<cast_source(kPairs), cast_target(kPairs)>{arguments}), ...);
    return kernel;
  }(std::make_index_sequence<kCastKernels>());
}

Kernel stats_kernel(DType dtype, const StatsArguments& arguments) {
  return [&]<size_t... kTypes>(std::index_sequence<kTypes...>) {
    Kernel kernel;
    const auto consider = [&]<DType kDType>(const StatsKernel<kDType>& body) {
      if (kDType == dtype) kernel = body;
    };
    (consider(StatsKernel<static_cast<DType>(kTypes)>{arguments}), ...);
    return kernel;
  }(std::make_index_sequence<kStatsKernels>());
}

}  // namespace pt2kit
