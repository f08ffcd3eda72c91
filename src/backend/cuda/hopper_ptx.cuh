// The Hopper instructions that the GEMM needs. Shared-memory addresses are 32-bit.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace glm_offload::cuda::ptx {

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

__device__ inline void InitBarrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes new barriers visible to the copy engine and to the rest of the cluster.
__device__ inline void PublishBarriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void SyncCluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ inline void ArriveExpectingBytes(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives at the same barrier in the cluster's block `rank`, if `active`. A predicate, because a
// branch here costs as much as a multiply.
__device__ inline void ArriveAtBlock(uint32_t barrier, int rank, bool active) {
  asm volatile(
      "{ .reg .b32 remote; .reg .pred active; setp.ne.b32 active, %2, 0;"
      "mapa.shared::cluster.u32 remote, %0, %1;"
      "@active mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank), "r"(int{active})
      : "memory");
}

__device__ inline void AwaitPhase(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// L2 policies: weights pass through once, and should not push out the input.
__device__ inline uint64_t EvictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline uint64_t EvictLast() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ inline void StoreIf(bool active, void* address, uint32_t value) {
  asm volatile(
      "{ .reg .pred active; setp.ne.b32 active, %2, 0; @active st.global.b32 [%0], %1; }" ::"l"(
          address),
      "r"(value), "r"(int{active}));
}

__device__ inline void PrefetchMap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies the map's box at (col, row) to shared memory, with zeros outside the matrix.
__device__ inline void LoadBox(uint32_t target, const CUtensorMap& map, int col, int row,
                               uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(col), "r"(row), "r"(barrier), "l"(policy)
      : "memory");
}

// The same, to that address and barrier in every block of the cluster.
__device__ inline void BroadcastBox(uint32_t target, const CUtensorMap& map, int col, int row,
                                    uint32_t barrier, int cluster, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(target),
      "l"(&map), "r"(col), "r"(row), "r"(barrier), "h"(static_cast<uint16_t>((1 << cluster) - 1)),
      "l"(policy)
      : "memory");
}

__device__ inline void LoadFourMatrices(uint32_t (&out)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row_address)
               : "memory");
}

// Transposes the 8 x 8 matrix of 16-bit values that a warp holds.
__device__ inline uint32_t Transpose(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Describes a tile of 128-byte swizzled rows, in which groups of eight rows are 1024 bytes apart.
__device__ inline uint64_t TileDescriptor(uint32_t address) {
  return (address & 0x3ffff) >> 4 | uint64_t{1} << 16 | uint64_t{1024 >> 4} << 32 |
         uint64_t{1} << 62;
}

__device__ inline void BeginMultiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a group of multiplies and waits for the group before it.
__device__ inline void EndMultiplies() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

template <int kCount>
__device__ void AwaitSums(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// sums[64, N] += a[64, 16] x b[N, 16] transposed, with `a` in shared memory or in registers.
// Inline assembly needs every register spelled out, hence the macros.
#define GLM_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define GLM_NAMES_32 GLM_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define GLM_NAMES_64 GLM_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define GLM_NAMES_96 GLM_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define GLM_NAMES_128 \
  GLM_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define GLM_NAMES_144 GLM_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define GLM_NAMES_160 GLM_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define GLM_NAMES_176 GLM_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define GLM_NAMES_192 GLM_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define GLM_NAMES_208 GLM_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define GLM_NAMES_224 GLM_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define GLM_NAMES_256 \
  GLM_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define GLM_SUMS_8(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define GLM_SUMS_16(i) GLM_SUMS_8(i), GLM_SUMS_8(i + 4)
#define GLM_SUMS_32(i) GLM_SUMS_16(i), GLM_SUMS_16(i + 8)
#define GLM_SUMS_64(i) GLM_SUMS_32(i), GLM_SUMS_32(i + 16)
#define GLM_SUMS_96(i) GLM_SUMS_64(i), GLM_SUMS_32(i + 32)
#define GLM_SUMS_128(i) GLM_SUMS_64(i), GLM_SUMS_64(i + 32)
#define GLM_SUMS_144(i) GLM_SUMS_128(i), GLM_SUMS_16(i + 64)
#define GLM_SUMS_160(i) GLM_SUMS_128(i), GLM_SUMS_32(i + 64)
#define GLM_SUMS_176(i) GLM_SUMS_160(i), GLM_SUMS_16(i + 80)
#define GLM_SUMS_192(i) GLM_SUMS_128(i), GLM_SUMS_64(i + 64)
#define GLM_SUMS_208(i) GLM_SUMS_192(i), GLM_SUMS_16(i + 96)
#define GLM_SUMS_224(i) GLM_SUMS_128(i), GLM_SUMS_96(i + 64)
#define GLM_SUMS_256(i) GLM_SUMS_128(i), GLM_SUMS_128(i + 64)
#define GLM_WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" GLM_NAMES_##n "}"
#define GLM_DEFINE_WGMMA(n, p0, p1, p2, p3, p4)                                                   \
  __device__ inline void Multiply(float(&sums)[n / 2], uint64_t a, uint64_t b) {                  \
    asm volatile(GLM_WGMMA(n) ", %" #p0 ", %" #p1 ", 1, 1, 1, 0, 0;"                              \
                 : GLM_SUMS_##n(0)                                                                \
                 : "l"(a), "l"(b));                                                               \
  }                                                                                               \
  __device__ inline void Multiply(float(&sums)[n / 2], const uint32_t(&a)[4], uint64_t b) {       \
    asm volatile(GLM_WGMMA(n) ", {%" #p0 ", %" #p1 ", %" #p2 ", %" #p3 "}, %" #p4 ", 1, 1, 1, 0;" \
                 : GLM_SUMS_##n(0)                                                                \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                           \
  }

GLM_DEFINE_WGMMA(16, 8, 9, 10, 11, 12)
GLM_DEFINE_WGMMA(32, 16, 17, 18, 19, 20)
GLM_DEFINE_WGMMA(64, 32, 33, 34, 35, 36)
GLM_DEFINE_WGMMA(96, 48, 49, 50, 51, 52)
GLM_DEFINE_WGMMA(128, 64, 65, 66, 67, 68)
GLM_DEFINE_WGMMA(144, 72, 73, 74, 75, 76)
GLM_DEFINE_WGMMA(160, 80, 81, 82, 83, 84)
GLM_DEFINE_WGMMA(176, 88, 89, 90, 91, 92)
GLM_DEFINE_WGMMA(192, 96, 97, 98, 99, 100)
GLM_DEFINE_WGMMA(208, 104, 105, 106, 107, 108)
GLM_DEFINE_WGMMA(224, 112, 113, 114, 115, 116)
GLM_DEFINE_WGMMA(256, 128, 129, 130, 131, 132)

}  // namespace glm_offload::cuda::ptx
