// A GEMM for Hopper with the activation fused and FP8 weights decoded in registers.
//
// The weights are the tensor cores' 64-row operand and the tokens the narrow one, so a small batch
// wastes little. One thread streams tiles into a ring in shared memory, starting on the weights
// while the previous kernel still runs; one to three warpgroups multiply them. Every output sums
// its columns in order, 16 at a time, whatever the tile: that is what makes it batch-invariant.
#include <cuda_fp8.h>

#include <iterator>

#include "backend/cuda/hopper_ptx.cuh"
#include "backend/cuda/kernels.h"
#include "backend/cuda/launch.cuh"

namespace glm_offload::cuda {
namespace {

constexpr int kWarpgroupThreads = 128;
constexpr int kRowBytes = 128;  // The width of a swizzled box.
constexpr int kBf16PerRow = kRowBytes / sizeof(Bf16);
constexpr int kStepsPerRow = kBf16PerRow / 16;
constexpr int kSwizzleAlignment = 1024;

struct Params {
  CUtensorMap weights;
  CUtensorMap input;
  CUtensorMap scales;
  Product product;
  HopperTile tile;
};

// The state of one thread's walk round the ring.
template <int kTokens, bool kFp8>
struct Ring {
  uint32_t tiles;
  uint32_t barriers;
  int warpgroups;
  int stages;
  int stage = 0;
  int phase = 0;

  __device__ uint32_t weights() const {
    return tiles + stage * HopperStageBytes(warpgroups, kTokens, kFp8);
  }
  __device__ uint32_t input(int box) const {
    return weights() + (warpgroups * kRowsPerWarpgroup + box * kTokens) * kRowBytes;
  }
  __device__ uint32_t scales() const { return input(2); }
  __device__ uint32_t full() const { return barriers + stage * 16; }
  __device__ uint32_t empty() const { return full() + 8; }
  __device__ void Advance() {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

// Calls visit(first_row, first_token) for this block's tiles. Tokens vary fastest, so that blocks
// that run together read the same weights.
template <int kTokens, typename Visit>
__device__ void ForEachTile(const Params& params, Visit visit) {
  const int cluster = params.tile.cluster;
  const int tile_rows = params.tile.warpgroups * kRowsPerWarpgroup;
  const int token_tiles = (params.product.tokens + kTokens - 1) / kTokens;
  for (int item = blockIdx.x / cluster;; item += gridDim.x / cluster) {
    const int cluster_row = item / token_tiles * cluster * tile_rows;
    if (cluster_row >= params.product.weights.rows) return;
    visit(cluster_row + blockIdx.x % cluster * tile_rows, item % token_tiles * kTokens);
  }
}

template <int kTokens, bool kFp8>
__device__ void Produce(const Params& params, Ring<kTokens, kFp8> ring) {
  constexpr int kInputBoxes = kFp8 ? 2 : 1;
  constexpr int kStageCols = kInputBoxes * kBf16PerRow;
  const int cols = params.product.weights.cols;
  const int cluster = params.tile.cluster;
  const int tile_rows = ring.warpgroups * kRowsPerWarpgroup;
  const int stage_bytes = (tile_rows + kInputBoxes * kTokens) * kRowBytes +
                          (kFp8 ? tile_rows * static_cast<int>(sizeof(float)) : 0);
  const int my_tokens = blockIdx.x % cluster * (kTokens / cluster);
  const uint64_t weight_policy = ptx::CachePolicy(/*read_once=*/params.product.tokens <= kTokens);
  const uint64_t input_policy = ptx::CachePolicy(/*read_once=*/false);

  const auto load_weights = [&](const Ring<kTokens, kFp8>& at, int row, int col) {
    ptx::ArriveExpectingBytes(at.full(), stage_bytes);
    ptx::LoadBox(at.weights(), params.weights, col, row, at.full(), weight_policy);
    if (kFp8) {
      ptx::LoadBox(at.scales(), params.scales, row, col / kColumnBlock, at.full(), weight_policy);
    }
  };

  bool first_tile = true;
  ForEachTile<kTokens>(params, [&](int row, int token) {
    int prefetched_cols = 0;
    if (first_tile) {
      first_tile = false;
      ptx::PrefetchMap(params.input);
      for (auto ahead = ring; ahead.phase == 0 && prefetched_cols < cols; ahead.Advance()) {
        load_weights(ahead, row, prefetched_cols);
        prefetched_cols += kStageCols;
      }
      AwaitPreviousKernel();
    }
    for (int col = 0; col < cols; col += kStageCols, ring.Advance()) {
      if (col >= prefetched_cols) {
        ptx::AwaitPhase(ring.empty(), ring.phase ^ 1);
        load_weights(ring, row, col);
      }
      for (int box = 0; box < kInputBoxes; ++box) {
        const int box_col = col + box * kBf16PerRow;
        if (cluster == 1) {
          ptx::LoadBox(ring.input(box), params.input, box_col, token, ring.full(), input_policy);
        } else {
          ptx::BroadcastBox(ring.input(box) + my_tokens * kRowBytes, params.input, box_col,
                            token + my_tokens, ring.full(), cluster);
        }
      }
    }
  });
}

// Two E4M3 codes to two bf16 weights, rounded exactly as the checkpoint reader rounds them.
__device__ uint32_t DecodePair(uint32_t codes, float scale) {
  const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
  return BitCast<uint32_t>(__floats2bfloat162_rn(values.x * scale, values.y * scale));
}

// Adds one stage to the sums. Calls release_previous() once the stage before it has been read.
template <int kTokens, typename Release>
__device__ void MultiplyStage(const Ring<kTokens, false>& ring, int warpgroup,
                              float (&sums)[kTokens / 2], Release release_previous) {
  const uint64_t weights =
      ptx::TileDescriptor(ring.weights() + warpgroup * kRowsPerWarpgroup * kRowBytes);
  const uint64_t input = ptx::TileDescriptor(ring.input(0));
  ptx::BeginMultiplies();
#pragma unroll
  for (int step = 0; step < kStepsPerRow; ++step) {
    ptx::Multiply(sums, weights + 2 * step, input + 2 * step);
  }
  ptx::EndMultiplies();
  release_previous();
}

template <int kTokens, typename Release>
__device__ void MultiplyStage(const Ring<kTokens, true>& ring, int /*warpgroup*/,
                              float (&sums)[kTokens / 2], Release release_previous) {
  const int lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 32 * 16;
  const uint32_t scale_address = ring.scales() + (warp_row + lane / 4) * sizeof(float);
  const float scales[2] = {ptx::LoadFloat(scale_address),
                           ptx::LoadFloat(scale_address + 8 * sizeof(float))};
  uint32_t codes[4][4];
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const int swizzled_chunk = (2 * pair + lane / 16) ^ (lane % 8);
    ptx::LoadFourMatrices(
        codes[pair], ring.weights() + (warp_row + lane % 16) * kRowBytes + swizzled_chunk * 16);
  }
  // Each half is decoded while the tensor cores work on the half before it.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t weights[kStepsPerRow][4];
#pragma unroll
    for (int step = 0; step < kStepsPerRow; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t four = codes[2 * half + step / 2][step % 2 * 2 + i % 2];
        weights[step][i] = DecodePair(four >> (i / 2 * 16), scales[i % 2]);
        asm volatile("" : "+r"(weights[step][i])::"memory");
      }
    }
    const uint64_t input = ptx::TileDescriptor(ring.input(half));
    ptx::BeginMultiplies();
#pragma unroll
    for (int step = 0; step < kStepsPerRow; ++step) {
      ptx::Multiply(sums, weights[step], input + 2 * step);
    }
    ptx::EndMultiplies();
    if (half == 0) release_previous();
  }
}

// A warp has 16 rows. For each 8 tokens, a thread holds rows lane / 4 and 8 below it, for tokens
// 2 * (lane % 4) and the next.
template <int kTokens>
__device__ void StoreTile(const Product& product, int warp_row, int first_token,
                          const float (&sums)[kTokens / 2]) {
  if (warp_row >= product.weights.rows) return;
  const int lane = threadIdx.x % 32;
  const int64_t width = OutputWidth(product.epilogue, product.weights.rows);
  // After the transpose, a thread holds two neighbouring outputs of one token.
  const auto store_bf16 = [&](int token, int first_output, Bf16 even, Bf16 odd) {
    const uint32_t pair = ptx::Transpose(even.bits | uint32_t{odd.bits} << 16);
    Bf16* row = static_cast<Bf16*>(product.output) + (token + lane / 4) * width;
    reinterpret_cast<uint32_t*>(row + first_output)[lane % 4] = pair;
  };
  const auto for_each_group = [&](auto store) {
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) {
      const int token = first_token + group * 8;
      if (token < product.tokens) store(token, &sums[group * 4]);
    }
  };
  if (product.epilogue == Epilogue::kSwiGlu) {
    for_each_group([&](int token, const float* four) {
      store_bf16(token, warp_row / 2,
                 Activate(ToBf16(four[0]), ToBf16(four[2]), product.swiglu_limit),
                 Activate(ToBf16(four[1]), ToBf16(four[3]), product.swiglu_limit));
    });
  } else if (product.epilogue == Epilogue::kBf16) {
    for_each_group([&](int token, const float* four) {
      store_bf16(token, warp_row, ToBf16(four[0]), ToBf16(four[1]));
      store_bf16(token, warp_row + 8, ToBf16(four[2]), ToBf16(four[3]));
    });
  } else {
    for_each_group([&](int token, const float* four) {
      float* out = static_cast<float*>(product.output) + (token + lane % 4 * 2) * width + warp_row +
                   lane / 4;
      out[0] = four[0];
      out[width] = four[1];
      out[8] = four[2];
      out[width + 8] = four[3];
    });
  }
}

template <int kTokens, bool kFp8>
__device__ void Consume(const Params& params, Ring<kTokens, kFp8> ring, int warpgroup) {
  const int cluster = params.tile.cluster;
  const int thread = threadIdx.x % kWarpgroupThreads;
  // Every block of the cluster writes into this block's ring, so each must hear of a free stage.
  const auto release = [&](uint32_t empty) {
    if (cluster == 1) {
      if (thread == 0) ptx::Arrive(empty);
    } else if (thread < cluster) {
      ptx::ArriveAtBlock(empty, thread);
    }
  };
  ForEachTile<kTokens>(params, [&](int row, int token) {
    float sums[kTokens / 2] = {};
    ptx::AwaitSums(sums);
    uint32_t previous = 0;
#pragma unroll 1
    for (int col = 0; col < params.product.weights.cols; col += kBf16PerRow * (kFp8 ? 2 : 1)) {
      ptx::AwaitPhase(ring.full(), ring.phase);
      MultiplyStage(ring, warpgroup, sums, [&] {
        if (col > 0) release(previous);
      });
      previous = ring.empty();
      ring.Advance();
    }
    ptx::AwaitSums(sums);
    release(previous);
    StoreTile<kTokens>(params.product, row + threadIdx.x / 32 * 16, token, sums);
  });
}

template <int kTokens, bool kFp8>
__global__ void __launch_bounds__((HopperMaxWarpgroups(kTokens) + 1) * kWarpgroupThreads, 1)
    HopperGemm(const __grid_constant__ Params params) {
  extern __shared__ std::byte shared[];
  __shared__ uint64_t barriers[2 * kHopperMaxStages];
  const HopperTile& tile = params.tile;
  const Ring<kTokens, kFp8> ring{
      (ptx::SharedAddress(shared) + kSwizzleAlignment - 1) / kSwizzleAlignment * kSwizzleAlignment,
      ptx::SharedAddress(barriers), tile.warpgroups, tile.stages};
  if (threadIdx.x < tile.stages) {
    auto mine = ring;
    mine.stage = threadIdx.x;
    ptx::InitBarrier(mine.full(), 1);
    ptx::InitBarrier(mine.empty(), tile.warpgroups * tile.cluster);
    ptx::PublishBarriers();
  }
  LetNextKernelStart();
  tile.cluster == 1 ? __syncthreads() : ptx::SyncCluster();

  // Wide tiles take the producer's registers for their sums.
  constexpr bool kWide = HopperMaxWarpgroups(kTokens) == 2;
  const int warpgroup = __shfl_sync(~0U, threadIdx.x / kWarpgroupThreads, 0);
  if (warpgroup == tile.warpgroups) {
    if (kWide) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x % kWarpgroupThreads == 0) Produce(params, ring);
  } else {
    if (kWide) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Consume(params, ring, warpgroup);
  }
  // A block must outlive its neighbours' arrivals at its barriers.
  __syncwarp();
  if (tile.cluster > 1) ptx::SyncCluster();
}

cudaError_t DescribeMatrix(CUtensorMap& map, CUtensorMapDataType type, int element_bytes,
                           const void* values, int rows, int cols, int box_rows, int box_cols) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (encode == nullptr) return cudaErrorCallRequiresNewerDriver;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(cols), static_cast<cuuint64_t>(rows)};
  const cuuint64_t row_bytes = sizes[0] * element_bytes;
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_cols), static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  return static_cast<cudaError_t>(
      encode(&map, type, 2, const_cast<void*>(values), sizes, &row_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? CU_TENSOR_MAP_SWIZZLE_NONE
                                                     : CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}

template <size_t kIndex = 0>
auto FindKernel(int tile_tokens, bool fp8) -> void (*)(Params) {
  if constexpr (kIndex == std::size(kHopperTileTokens)) {
    return nullptr;
  } else {
    constexpr int kTokens = kHopperTileTokens[kIndex];
    if (tile_tokens != kTokens) return FindKernel<kIndex + 1>(tile_tokens, fp8);
    return fp8 ? HopperGemm<kTokens, true> : HopperGemm<kTokens, false>;
  }
}

}  // namespace

cudaError_t LaunchHopperGemm(const Product& product, const HopperTile& tile, cudaStream_t stream) {
  const MatrixView& weights = product.weights;
  const int tile_rows = tile.warpgroups * kRowsPerWarpgroup;
  const int weight_bytes = weights.fp8() ? 1 : 2;
  Params params{.product = product, .tile = tile};
  cudaError_t error = DescribeMatrix(
      params.weights,
      weights.fp8() ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
      weight_bytes, weights.values, weights.rows, weights.cols, tile_rows,
      kRowBytes / weight_bytes);
  if (error != cudaSuccess) return error;
  error =
      DescribeMatrix(params.input, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, sizeof(Bf16), product.input,
                     product.tokens, weights.cols, tile.tokens / tile.cluster, kBf16PerRow);
  if (error != cudaSuccess) return error;
  if (weights.fp8()) {
    error = DescribeMatrix(params.scales, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, sizeof(float),
                           weights.scales, weights.cols / kColumnBlock, weights.rows, 1, tile_rows);
    if (error != cudaSuccess) return error;
  }

  const auto kernel = FindKernel(tile.tokens, weights.fp8());
  error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kHopperSharedBytes + kSwizzleAlignment);
  if (error != cudaSuccess) return error;
  // Handing registers over takes a whole warpgroup; otherwise the producer is a single warp.
  const int producer_threads = HopperMaxWarpgroups(tile.tokens) == 2 ? kWarpgroupThreads : 32;
  const int ring_bytes =
      tile.stages * HopperStageBytes(tile.warpgroups, tile.tokens, weights.fp8());
  return Launch(kernel,
                {tile.blocks, tile.warpgroups * kWarpgroupThreads + producer_threads,
                 ring_bytes + kSwizzleAlignment, tile.cluster},
                stream, params);
}

}  // namespace glm_offload::cuda
