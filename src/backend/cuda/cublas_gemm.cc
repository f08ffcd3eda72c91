// cuBLASLt is column-major, so it sees each row-major matrix transposed: the weights are A
// [cols, rows] with op T, the input is B [cols, tokens], and D [rows, tokens] is our output.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "backend/cuda/gemm.h"
#include "backend/cuda/kernels.h"

namespace glm_offload::cuda {
namespace {

using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

template <typename Value>
cublasStatus_t Set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
                   Value value) {
  return cublasLtMatmulDescSetAttribute(operation, attribute, &value, sizeof(value));
}

template <typename Value>
cublasStatus_t Set(cublasLtMatmulPreference_t preference,
                   cublasLtMatmulPreferenceAttributes_t attribute, Value value) {
  return cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(value));
}

}  // namespace

struct CublasLt::Descriptors {
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
  Layout weights;
  Layout input;
  Layout output;
};

absl::StatusOr<std::unique_ptr<CublasLt>> CublasLt::Create(const ScratchShape& limits) {
  auto library = std::make_unique<CublasLt>();
  RETURN_IF_CUDA_ERROR(CreateInto(library->handle_, cublasLtCreate));
  ASSIGN_OR_RETURN(library->workspace_, AllocateOnDevice<std::byte>(kCublasWorkspaceBytes));
  ASSIGN_OR_RETURN(library->gate_up_, AllocateOnDevice<Bf16>(limits.tokens * 2 * limits.width));
  if (limits.fp8_inputs) {
    const int64_t inputs = limits.tokens * std::max(limits.hidden, limits.width);
    ASSIGN_OR_RETURN(library->input_codes_, AllocateOnDevice<uint8_t>(inputs));
    ASSIGN_OR_RETURN(library->input_scales_, AllocateOnDevice<float>(inputs / kColumnBlock));
  }
  return library;
}

absl::StatusOr<std::shared_ptr<CublasLt::Descriptors>> CublasLt::Describe(const Product& product) {
  const MatrixView& weights = product.weights;
  const cudaDataType_t in = weights.fp8() ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
  const cudaDataType_t out = product.epilogue == Epilogue::kF32 ? CUDA_R_32F : CUDA_R_16BF;
  auto descriptors = std::make_shared<Descriptors>();
  RETURN_IF_CUDA_ERROR(
      CreateInto(descriptors->operation, cublasLtMatmulDescCreate, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  RETURN_IF_CUDA_ERROR(Set(descriptors->operation.get(), CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T));
  if (weights.fp8()) {
    for (const auto mode : {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE}) {
      RETURN_IF_CUDA_ERROR(
          Set(descriptors->operation.get(), mode, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F));
    }
  }
  RETURN_IF_CUDA_ERROR(CreateInto(descriptors->weights, cublasLtMatrixLayoutCreate, in,
                                  weights.cols, weights.rows, weights.cols));
  RETURN_IF_CUDA_ERROR(CreateInto(descriptors->input, cublasLtMatrixLayoutCreate, in, weights.cols,
                                  product.tokens, weights.cols));
  RETURN_IF_CUDA_ERROR(CreateInto(descriptors->output, cublasLtMatrixLayoutCreate, out,
                                  weights.rows, product.tokens, weights.rows));
  return descriptors;
}

absl::Status CublasLt::SetTokens(const Descriptors& descriptors, uint64_t tokens) {
  for (const Layout* layout : {&descriptors.input, &descriptors.output}) {
    RETURN_IF_CUDA_ERROR(cublasLtMatrixLayoutSetAttribute(
        layout->get(), CUBLASLT_MATRIX_LAYOUT_COLS, &tokens, sizeof(tokens)));
  }
  return absl::OkStatus();
}

bool CublasLt::Accepts(const Descriptors& descriptors, const cublasLtMatmulAlgo_t& algorithm,
                       int tokens) const {
  cublasLtMatmulHeuristicResult_t result{};
  return SetTokens(descriptors, tokens).ok() &&
         cublasLtMatmulAlgoCheck(handle_.get(), descriptors.operation.get(),
                                 descriptors.weights.get(), descriptors.input.get(),
                                 descriptors.output.get(), descriptors.output.get(), &algorithm,
                                 &result) == CUBLAS_STATUS_SUCCESS &&
         result.workspaceSize <= kCublasWorkspaceBytes;
}

absl::Status CublasLt::PointAtScales(const Descriptors& descriptors,
                                     const MatrixView& weights) const {
  cublasLtMatmulDesc_t operation = descriptors.operation.get();
  RETURN_IF_CUDA_ERROR(
      Set(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, weights.library_scales));
  RETURN_IF_CUDA_ERROR(Set(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, input_scales_.get()));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Gemm>> CublasLt::Candidates(const Product& product,
                                                       bool allow_split_sums, int count) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<Descriptors> descriptors, Describe(product));
  if (product.weights.fp8()) RETURN_IF_ERROR(PointAtScales(*descriptors, product.weights));

  Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference;
  RETURN_IF_CUDA_ERROR(CreateInto(preference, cublasLtMatmulPreferenceCreate));
  RETURN_IF_CUDA_ERROR(Set(preference.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                           uint64_t{kCublasWorkspaceBytes}));
  // The default mask would also let partial sums be rounded to bf16.
  const uint32_t reductions =
      allow_split_sums ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE;
  RETURN_IF_CUDA_ERROR(
      Set(preference.get(), CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions));

  std::vector<cublasLtMatmulHeuristicResult_t> suggestions(count);
  RETURN_IF_CUDA_ERROR(cublasLtMatmulAlgoGetHeuristic(
      handle_.get(), descriptors->operation.get(), descriptors->weights.get(),
      descriptors->input.get(), descriptors->output.get(), descriptors->output.get(),
      preference.get(), count, suggestions.data(), &count));

  std::vector<Gemm> candidates;
  for (int i = 0; i < count; ++i) {
    if (suggestions[i].state != CUBLAS_STATUS_SUCCESS) continue;
    const cublasLtMatmulAlgo_t algorithm = suggestions[i].algo;
    candidates.push_back(
        {.name = absl::StrCat("cuBLASLt #", i),
         .run = [this, descriptors, algorithm](
                    const Product& next,
                    cudaStream_t stream) { return Run(*descriptors, algorithm, next, stream); },
         .accepts = [this, descriptors,
                     algorithm](int tokens) { return Accepts(*descriptors, algorithm, tokens); }});
  }
  return candidates;
}

absl::Status CublasLt::Run(const Descriptors& descriptors, const cublasLtMatmulAlgo_t& algorithm,
                           const Product& product, cudaStream_t stream) const {
  const MatrixView& weights = product.weights;
  const void* input = product.input;
  if (weights.fp8()) {
    RETURN_IF_CUDA_ERROR(LaunchQuantize(product.input, product.tokens, weights.cols,
                                        input_codes_.get(), input_scales_.get(), stream));
    RETURN_IF_ERROR(PointAtScales(descriptors, weights));
    input = input_codes_.get();
  }
  RETURN_IF_ERROR(SetTokens(descriptors, product.tokens));
  const bool activate = product.epilogue == Epilogue::kSwiGlu;
  void* output = activate ? gate_up_.get() : product.output;
  const float alpha = 1;
  const float beta = 0;
  RETURN_IF_CUDA_ERROR(cublasLtMatmul(
      handle_.get(), descriptors.operation.get(), &alpha, weights.values, descriptors.weights.get(),
      input, descriptors.input.get(), &beta, output, descriptors.output.get(), output,
      descriptors.output.get(), &algorithm, workspace_.get(), kCublasWorkspaceBytes, stream));
  if (activate) {
    RETURN_IF_CUDA_ERROR(LaunchSwiGlu(gate_up_.get(), static_cast<Bf16*>(product.output),
                                      int64_t{product.tokens} * weights.rows / 2,
                                      product.swiglu_limit, stream));
  }
  return absl::OkStatus();
}

}  // namespace glm_offload::cuda
