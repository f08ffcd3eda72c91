// A GEMM for Hopper with the activation fused and FP8 weights decoded in registers.
//
// The weights are the tensor cores' 64-row operand and the tokens the narrow one, so a small batch
// wastes little. One thread streams weights into a ring in shared memory, even while the previous
// kernel still runs, and another adds the input; one to three warpgroups multiply them. Every
// output sums its columns in order, 16 at a time, whatever the tile: that is what makes it
// batch-invariant.
#include <cuda_bf16.h>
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
constexpr int kBarrierPairBytes = 2 * sizeof(uint64_t);

struct Params {
  CUtensorMap weights;
  CUtensorMap input;

  Product product;
  HopperTile tile;
};

template <bool kFp8>
constexpr int kInputBoxes = kFp8 ? 2 : 1;
template <bool kFp8>
constexpr int kStageCols = kInputBoxes<kFp8>* kBf16PerRow;

// One thread's walk round the ring.
template <int kTokens, bool kFp8>
class Ring {
 public:
  __device__ Ring(uint32_t tiles, uint32_t barriers, const HopperTile& tile)
      : first_tile_(tiles),
        first_barrier_(barriers),
        end_barrier_(barriers + tile.stages * kBarrierPairBytes),
        weight_bytes_(tile.rows * kRowBytes),
        tile_(tiles),
        barrier_(barriers) {}

  __device__ uint32_t weights() const { return tile_; }
  __device__ uint32_t input(int box) const {
    return tile_ + weight_bytes_ + box * kTokens * kRowBytes;
  }
  __device__ uint32_t full() const { return barrier_; }
  __device__ uint32_t empty() const { return barrier_ + sizeof(uint64_t); }
  __device__ void AwaitFull() const { ptx::AwaitPhase(full(), phase_); }
  __device__ void AwaitEmpty() const { ptx::AwaitPhase(empty(), phase_ ^ 1); }

  __device__ void Advance() {
    tile_ = input(kInputBoxes<kFp8>);
    barrier_ += kBarrierPairBytes;
    if (barrier_ == end_barrier_) {
      tile_ = first_tile_;
      barrier_ = first_barrier_;
      phase_ ^= 1;
    }
  }

 private:
  uint32_t first_tile_;
  uint32_t first_barrier_;
  uint32_t end_barrier_;
  uint32_t weight_bytes_;
  uint32_t tile_;
  uint32_t barrier_;
  int phase_ = 0;
};

struct Work {
  int row;
  int token;
  int part;
  int first_col;
  int end_col;
};

// Calls visit(work) for this block's share. Tokens vary fastest, so that blocks that run together
// read the same weights.
template <int kTokens, typename Visit>
__device__ void ForEachWork(const Params& params, Visit visit) {
  const HopperTile& tile = params.tile;
  const int cols = params.product.weights.cols;
  const int token_tiles = (params.product.tokens + kTokens - 1) / kTokens;
  for (int item = blockIdx.x / tile.cluster;; item += gridDim.x / tile.cluster) {
    const int part = item / token_tiles % tile.parts;
    const int cluster_row = item / token_tiles / tile.parts * tile.cluster * tile.rows;
    if (cluster_row >= params.product.weights.rows) return;
    visit(Work{cluster_row + static_cast<int>(blockIdx.x % tile.cluster) * tile.rows,
               item % token_tiles * kTokens, part, FirstColumnOfPart(part, tile.parts, cols),
               FirstColumnOfPart(part + 1, tile.parts, cols)});
  }
}

// Calls load(ring, work, col) for each stage, once it is free.
template <int kTokens, bool kFp8, typename Load>
__device__ void Produce(const Params& params, Ring<kTokens, kFp8> ring, int bytes, Load load) {
  ForEachWork<kTokens>(params, [&](const Work& work) {
#pragma unroll 1
    for (int col = work.first_col; col < work.end_col; col += kStageCols<kFp8>, ring.Advance()) {
      ring.AwaitEmpty();
      ptx::ArriveExpectingBytes(ring.full(), bytes);
      load(ring, work, col);
    }
  });
}

template <int kTokens, bool kFp8>
__device__ void LoadWeights(const Params& params, const Ring<kTokens, kFp8>& start) {
  const uint64_t policy = ptx::EvictFirst();
  Produce(params, start, params.tile.rows * kRowBytes,
          [&](const auto& ring, const Work& work, int col) {
            ptx::LoadBox(ring.weights(), params.weights, col, work.row, ring.full(), policy);
          });
}

template <int kTokens, bool kFp8>
__device__ void LoadInput(const Params& params, const Ring<kTokens, kFp8>& start) {
  const int cluster = params.tile.cluster;
  const int my_tokens = blockIdx.x % cluster * (kTokens / cluster);
  const uint64_t policy = ptx::EvictLast();
  ptx::PrefetchMap(params.input);
  // No output is stored before this input has arrived, so the one wait covers both.
  AwaitPreviousKernel();
  Produce(params, start, kInputBoxes<kFp8> * kTokens * kRowBytes,
          [&](const auto& ring, const Work& work, int col) {
            for (int box = 0; box < kInputBoxes<kFp8>; ++box, col += kBf16PerRow) {
              if (cluster == 1) {
                ptx::LoadBox(ring.input(box), params.input, col, work.token, ring.full(), policy);
              } else {
                ptx::BroadcastBox(ring.input(box) + my_tokens * kRowBytes, params.input, col,
                                  work.token + my_tokens, ring.full(), cluster, policy);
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
__device__ void MultiplyStage(const Ring<kTokens, true>& ring, float2 scales,
                              float (&sums)[kTokens / 2], Release release_previous) {
  const int lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 32 * 16;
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
        weights[step][i] = DecodePair(four >> (i / 2 * 16), i % 2 == 0 ? scales.x : scales.y);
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
__device__ void StoreTile(const Product& product, const Work& work, int warp_row,
                          const float (&sums)[kTokens / 2]) {
  const int lane = threadIdx.x % 32;
  const int64_t width = OutputWidth(product.epilogue, product.weights.rows);
  // After the transpose, a thread holds two neighbouring outputs of one token.
  const auto store_bf16 = [&](int group, int first_output, Bf16 even, Bf16 odd) {
    const int token = work.token + lane / 4;
    Bf16* row = static_cast<Bf16*>(product.output) + token * width + first_output + lane % 4 * 2;
    ptx::StoreIf(token + group * 8 < product.tokens, row + group * 8 * width,
                 ptx::Transpose(even.bits | uint32_t{odd.bits} << 16));
  };
  // No branches, so that the groups' latencies overlap: the tensor cores idle meanwhile.
  const auto for_each_group = [&](auto store) {
#pragma unroll
    for (int group = 0; group < kTokens / 8; ++group) store(group, &sums[group * 4]);
  };
  if (product.epilogue == Epilogue::kSwiGlu) {
    for_each_group([&](int group, const float* four) {
      store_bf16(group, warp_row / 2,
                 Activate(ToBf16(four[0]), ToBf16(four[2]), product.swiglu_limit),
                 Activate(ToBf16(four[1]), ToBf16(four[3]), product.swiglu_limit));
    });
  } else if (product.epilogue == Epilogue::kBf16) {
    for_each_group([&](int group, const float* four) {
      store_bf16(group, warp_row, ToBf16(four[0]), ToBf16(four[1]));
      store_bf16(group, warp_row + 8, ToBf16(four[2]), ToBf16(four[3]));
    });
  } else {
    for_each_group([&](int group, const float* four) {
      const int token = work.token + group * 8;
      if (token >= product.tokens) return;
      float* out = static_cast<float*>(product.output) +
                   (work.part * product.tokens + token + lane % 4 * 2) * width + warp_row +
                   lane / 4;
      out[0] = four[0];
      out[width] = four[1];
      out[8] = four[2];
      out[width + 8] = four[3];
    });
  }
}

// The scales of a thread's two rows, read one stage ahead of their use.
class ScaleReader {
 public:
  __device__ ScaleReader(const MatrixView& weights, int warp_row, int first_col)
      : step_(weights.scale_step()) {
    const int row = min(warp_row, weights.rows - 16) + threadIdx.x % 32 / 4;
    upper_ = weights.ScalesOf(row) + first_col / kColumnBlock * step_;
    lower_ = weights.ScalesOf(row + 8) + first_col / kColumnBlock * step_;
    Next(/*more=*/true);
  }

  __device__ float2 Next(bool more) {
    const float2 scales = next_;
    if (more) next_ = {__ldg(upper_), __ldg(lower_)};
    upper_ += step_;
    lower_ += step_;
    return scales;
  }

 private:
  int step_;
  const float* upper_;
  const float* lower_;
  float2 next_ = {};
};

template <int kTokens, bool kFp8>
__device__ void Consume(const Params& params, Ring<kTokens, kFp8> ring, int warp) {
  const Product& product = params.product;
  // Every block of the cluster writes into this block's ring, so each must hear of a free stage.
  const int thread = threadIdx.x % kWarpgroupThreads;
  const bool releases = thread < params.tile.cluster;
  const int row_in_tile = warp * 16;
  ForEachWork<kTokens>(params, [&](const Work& work) {
    const int warp_row = work.row + row_in_tile;
    float sums[kTokens / 2] = {};
    uint32_t previous = 0;
    const auto multiply = [&](auto weights_of_stage) {
      ptx::AwaitSums(sums);
#pragma unroll 1
      for (int col = work.first_col; col < work.end_col; col += kStageCols<kFp8>, ring.Advance()) {
        const auto weights = weights_of_stage(col + kStageCols<kFp8> < work.end_col);
        ring.AwaitFull();
        MultiplyStage(ring, weights, sums,
                      [&] { ptx::ArriveAtBlock(previous, thread, releases && previous != 0); });
        previous = ring.empty();
      }
      ptx::AwaitSums(sums);
    };
    if constexpr (kFp8) {
      ScaleReader scales(product.weights, warp_row, work.first_col);
      multiply([&](bool more) { return scales.Next(more); });
    } else {
      multiply([&](bool) { return warp / 4; });
    }
    ptx::ArriveAtBlock(previous, thread, releases);
    if (row_in_tile < params.tile.rows && warp_row < product.weights.rows) {
      StoreTile<kTokens>(product, work, warp_row, sums);
    }
  });
}

template <int kTokens, bool kFp8>
__global__ void __launch_bounds__((HopperMaxWarpgroups(kTokens) + 1) * kWarpgroupThreads, 1)
    HopperGemm(const __grid_constant__ Params params) {
  extern __shared__ std::byte shared[];
  __shared__ uint64_t barriers[2 * kHopperMaxStages];
  const HopperTile& tile = params.tile;
  const int warpgroups = CeilDiv(tile.rows, kRowsPerWarpgroup);
  const Ring<kTokens, kFp8> ring(RoundUp(ptx::SharedAddress(shared), kSwizzleAlignment),
                                 ptx::SharedAddress(barriers), tile);
  if (threadIdx.x < tile.stages) {
    ptx::InitBarrier(ring.full() + threadIdx.x * kBarrierPairBytes, /*arrivals=*/2);
    ptx::InitBarrier(ring.empty() + threadIdx.x * kBarrierPairBytes, warpgroups * tile.cluster);
    ptx::PublishBarriers();
  }
  if (threadIdx.x == 32) ptx::PrefetchMap(params.weights);
  LetNextKernelStart();
  tile.cluster == 1 ? __syncthreads() : ptx::SyncCluster();

  // Wide tiles take the producer's registers for their sums.
  constexpr bool kWide = HopperMaxWarpgroups(kTokens) == 2;
  // The shuffle tells the compiler that a warp agrees, so the ring stays in uniform registers.
  const int warp = __shfl_sync(~0U, threadIdx.x / 32, 0);
  if (warp / 4 == warpgroups) {
    if (kWide) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x % kWarpgroupThreads == 0) LoadWeights(params, ring);
    if (threadIdx.x % kWarpgroupThreads == 32) LoadInput(params, ring);
  } else {
    if (kWide) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Consume(params, ring, warp);
  }
  // A block must outlive its neighbours' arrivals at its barriers.
  __syncwarp();
  if (tile.cluster > 1) ptx::SyncCluster();
}

// For boxes of `box_rows` rows of kRowBytes each.
cudaError_t DescribeMatrix(CUtensorMap& map, const MatrixView& matrix, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  if (encode == nullptr) return cudaErrorCallRequiresNewerDriver;
  const cuuint32_t element_bytes = matrix.fp8() ? 1 : sizeof(Bf16);
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.cols),
                              static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t row_bytes = sizes[0] * element_bytes;
  const cuuint32_t box[] = {kRowBytes / element_bytes, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  return static_cast<cudaError_t>(
      encode(&map, matrix.fp8() ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
             2, const_cast<void*>(matrix.values), sizes, &row_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}

template <size_t kIndex = 0>
auto FindKernel(int tile_tokens, bool fp8) -> void (*)(Params) {
  if constexpr (kIndex == std::size(kHopperTileTokens)) {
    return nullptr;
  } else {
    constexpr int kTokens = kHopperTileTokens[kIndex];
    if (tile_tokens != kTokens) return FindKernel<kIndex + 1>(tile_tokens, fp8);
    if constexpr (kTokens <= HopperMaxTileTokens(/*fp8=*/true)) {
      if (fp8) return HopperGemm<kTokens, true>;
    }
    return fp8 ? nullptr : HopperGemm<kTokens, false>;
  }
}

}  // namespace

cudaError_t LaunchHopperGemm(const Product& product, const HopperTile& tile, cudaStream_t stream) {
  const MatrixView& weights = product.weights;
  Params params{.product = product, .tile = tile};
  cudaError_t error = DescribeMatrix(params.weights, weights, tile.rows);
  if (error != cudaSuccess) return error;
  error = DescribeMatrix(params.input, {product.input, product.tokens, weights.cols},
                         tile.tokens / tile.cluster);
  if (error != cudaSuccess) return error;

  const auto kernel = FindKernel(tile.tokens, weights.fp8());
  error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kHopperSharedBytes + kSwizzleAlignment);
  if (error != cudaSuccess) return error;
  // Handing registers over takes a whole warpgroup; otherwise two warps do.
  const int producer_threads = HopperMaxWarpgroups(tile.tokens) == 2 ? kWarpgroupThreads : 64;
  const int consumer_threads = CeilDiv(tile.rows, kRowsPerWarpgroup) * kWarpgroupThreads;
  const int ring_bytes =
      tile.stages * HopperStageBytes(tile, weights.fp8()) + HopperSlackBytes(tile);
  return Launch(kernel,
                {tile.blocks, consumer_threads + producer_threads, ring_bytes + kSwizzleAlignment,
                 tile.cluster},
                stream, params);
}

}  // namespace glm_offload::cuda
