#pragma once

#include <utility>
#include <variant>

#include "gpu/kernels/batch.h"
#include "gpu/kernels/cast.h"
#include "gpu/kernels/checksum.h"
#include "gpu/kernels/difference.h"
#include "gpu/kernels/distance.h"
#include "gpu/kernels/low_rank.h"
#include "gpu/kernels/move.h"
#include "gpu/kernels/stats.h"
#include "gpu/kernels/steps.h"

namespace pt2kit {

/// The dtypes that a GPU casts among. Each pair is a kernel for each architecture, so the host casts the rare dtypes.
constexpr std::array kDeviceCastDTypes = {DType::float32, DType::bfloat16, DType::float16, DType::float8_e4m3fn,
                                          DType::float8_e5m2};
constexpr size_t kCastKernels = kDeviceCastDTypes.size() * (kDeviceCastDTypes.size() - 1);
constexpr size_t kStatsKernels = static_cast<size_t>(DType::complex32);  // The real dtypes come before complex32.

constexpr DType cast_source(size_t pair) { return kDeviceCastDTypes[pair % kDeviceCastDTypes.size()]; }
constexpr DType cast_target(size_t pair) { return cast_source(pair + 1 + pair / kDeviceCastDTypes.size()); }

template <size_t... kPairs>
auto list_tasks(std::index_sequence<kPairs...>)
    -> std::variant<MoveKernel, HashKernel, StepsKernel, ListedStepsKernel, ChecksumKernel, LowRankKernel,
                    DistanceKernel, DifferenceKernel, CountKernel,
                    CastKernel<cast_source(kPairs), cast_target(kPairs)>...>;

/// Work on one tile. Tasks of one type are launched together, as a `BatchKernel`.
using GpuTask = decltype(list_tasks(std::make_index_sequence<kCastKernels>()));

template <typename... Bodies, size_t... kTypes>
auto list_kernels(const std::variant<Bodies...>*, std::index_sequence<kTypes...>)
    -> std::variant<CommitKernel, BatchKernel<Bodies>..., StatsKernel<static_cast<DType>(kTypes)>...>;

/// Any kernel, with its arguments.
using Kernel = decltype(list_kernels(static_cast<GpuTask*>(nullptr), std::make_index_sequence<kStatsKernels>()));

/// Whether `cast_kernel` has a kernel for the pair.
bool has_cast_kernel(DType from, DType to);
GpuTask cast_kernel(DType from, DType to, const CastArguments& arguments);
/// The kernel that summarizes a real dtype.
Kernel stats_kernel(DType dtype, const StatsArguments& arguments);

}  // namespace pt2kit
