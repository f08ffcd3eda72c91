#include "checkpoint/format/stored_matrix.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "checkpoint/format/module_tensors.h"
#include "checkpoint/format/unsupported.h"
#include "checkpoint/io/text.h"

namespace glm_offload {
namespace {

using Shape = std::vector<int64_t>;
using DTypes = std::vector<std::string>;

constexpr int64_t kNvfp4GroupSize = 16;

DTypes FloatDTypes() { return {"BF16", "F16", "F32"}; }

absl::Status ExpectDType(const StoredTensor& tensor, const DTypes& dtypes) {
  if (absl::c_linear_search(dtypes, tensor.dtype)) return absl::OkStatus();
  return absl::UnimplementedError(
      tensor.Describe("that dtype is not supported here; expected " + absl::StrJoin(dtypes, ", ")));
}

absl::Status ExpectShape(const StoredTensor& tensor, const Shape& shape) {
  if (tensor.shape == shape) return absl::OkStatus();
  return absl::InvalidArgumentError(
      tensor.Describe(absl::StrCat("the sizes in ", kConfigFile, " need ", ShapeText(shape))));
}

absl::StatusOr<StoredTensor> GetChecked(ModuleTensors& module, const std::string& parameter,
                                        const DTypes& dtypes, const Shape& shape) {
  ASSIGN_OR_RETURN(StoredTensor tensor, module.Get(parameter));
  RETURN_IF_ERROR(ExpectDType(tensor, dtypes));
  RETURN_IF_ERROR(ExpectShape(tensor, shape));
  return tensor;
}

absl::Status FindScale(ModuleTensors& module, const DTypes& dtypes, StoredMatrix& matrix) {
  // Despite its name, weight_scale_inv is a multiplier too.
  const char* parameter = module.Has("weight_scale_inv") ? "weight_scale_inv" : "weight_scale";
  absl::StatusOr<StoredTensor> scale = module.Get(parameter);
  if (absl::IsNotFound(scale.status())) {
    return absl::NotFoundError(matrix.values.Describe(
        absl::StrCat("it is quantized but has no scale: ", scale.status().message())));
  }
  ASSIGN_OR_RETURN(matrix.scale, std::move(scale));
  if (matrix.scale->dtype == "U8" || matrix.scale->dtype == "F8_E8M0") {
    return UnsupportedFormat(matrix.scale->Describe("its matrix"), "MXFP4 or MXFP8");
  }
  return ExpectDType(*matrix.scale, dtypes);
}

// The ways in which the scale tensor can cover the matrix. A shape alone does not give the block
// size, since the last block may be partial.
std::vector<ScaleBlock> MatchingBlocks(const StoredMatrix& matrix,
                                       const std::vector<ScaleBlock>& declared) {
  Shape shape = matrix.scale->shape;
  if (shape == Shape{matrix.rows} || shape == Shape{matrix.rows, 1}) return {{1, matrix.cols}};
  // ModelOpt keeps the blocks' own axes, as [rows, 1, cols, 1].
  if (shape.size() == 4 && shape[1] == 1 && shape[3] == 1) shape = {shape[0], shape[2]};
  if (matrix.scale->IsScalar()) return {{matrix.rows, matrix.cols}};
  std::vector<ScaleBlock> matching;
  for (const ScaleBlock& block : declared) {
    if (shape == Shape{CeilDiv(matrix.rows, block.rows), CeilDiv(matrix.cols, block.cols)}) {
      matching.push_back({std::min(block.rows, matrix.rows), std::min(block.cols, matrix.cols)});
    }
  }
  if (matching.empty() && matrix.has_halves && (shape == Shape{2} || shape == Shape{2, 1})) {
    return {{matrix.rows / 2, matrix.cols}};
  }
  return matching;
}

absl::Status ChooseBlock(const std::vector<ScaleBlock>& declared, StoredMatrix& matrix) {
  const std::vector<ScaleBlock> matching = MatchingBlocks(matrix, declared);
  if (!matching.empty() && absl::c_count(matching, matching[0]) == std::ssize(matching)) {
    matrix.block = matching[0];
    return absl::OkStatus();
  }
  std::string advice = absl::StrCat("a ", ShapeText({matrix.rows, matrix.cols}),
                                    " matrix needs one scale, or one for each row");
  for (const ScaleBlock& block : declared) {
    absl::StrAppend(&advice, ", or for each ", block.rows, "x", block.cols, " block");
  }
  if (!matching.empty()) advice += ", and more than one of these fits";
  return absl::InvalidArgumentError(matrix.scale->Describe(advice));
}

absl::Status FindFp8Tensors(ModuleTensors& module, const QuantizationConfig& config,
                            StoredMatrix& matrix) {
  matrix.encoding = Encoding::kFp8;
  RETURN_IF_ERROR(ExpectShape(matrix.values, {matrix.rows, matrix.cols}));
  RETURN_IF_ERROR(FindScale(module, FloatDTypes(), matrix));
  // Early compressed-tensors releases saved a zero point of zero.
  if (module.Has("weight_zero_point")) {
    ASSIGN_OR_RETURN(matrix.zero_point,
                     GetChecked(module, "weight_zero_point",
                                {kFp8DType, "I8", "BF16", "F16", "F32"}, matrix.scale->shape));
  }
  return ChooseBlock(config.fp8_blocks, matrix);
}

absl::Status FindNvfp4Tensors(ModuleTensors& module, bool compressed_tensors,
                              StoredMatrix& matrix) {
  matrix.encoding = Encoding::kNvfp4;
  matrix.bits = 4;
  matrix.block = {1, kNvfp4GroupSize};
  matrix.divides_by_global_scale = compressed_tensors;
  if (!compressed_tensors && matrix.rows % 2 == 0 &&
      matrix.values.shape == Shape{matrix.rows / 2, matrix.cols}) {
    return UnsupportedFormat(matrix.values.Describe("its matrix"), "ModelOpt INT4-AWQ");
  }
  RETURN_IF_ERROR(ExpectShape(matrix.values, {matrix.rows, CeilDiv(matrix.cols, 2)}));
  RETURN_IF_ERROR(FindScale(module, {kFp8DType, "BF16", "F16", "F32"}, matrix));
  RETURN_IF_ERROR(ExpectShape(*matrix.scale, {matrix.rows, matrix.scale_cols()}));
  ASSIGN_OR_RETURN(matrix.global_scale,
                   module.Get(compressed_tensors ? "weight_global_scale" : "weight_scale_2"));
  RETURN_IF_ERROR(ExpectDType(*matrix.global_scale, FloatDTypes()));
  return matrix.global_scale->IsScalar() ? absl::OkStatus()
                                         : ExpectShape(*matrix.global_scale, {1});
}

// The packings that give the values their shape. Only narrow matrices fit two.
std::vector<IntegerPacking> MatchingPackings(int bits, const StoredMatrix& matrix) {
  std::vector<IntegerPacking> packings = {{bits}};
  if (32 % bits != 0) packings.push_back({bits, /*pads_words=*/true});
  std::erase_if(packings, [&](const IntegerPacking& packing) {
    return matrix.values.shape != Shape{matrix.rows, packing.Words(matrix.cols)};
  });
  return packings;
}

// Sets the matrix's packing, and returns the config's schemes that could have produced it.
absl::StatusOr<std::vector<IntegerScheme>> ChoosePacking(const QuantizationConfig& config,
                                                         StoredMatrix& matrix) {
  const bool packed = matrix.encoding == Encoding::kPackedInt;
  std::vector<std::pair<IntegerScheme, IntegerPacking>> matches;
  for (const IntegerScheme& scheme : config.integer_schemes) {
    if (packed) {
      for (const IntegerPacking& packing : MatchingPackings(scheme.bits, matrix)) {
        matches.emplace_back(scheme, packing);
      }
    } else if (matrix.values.shape == Shape{matrix.rows, matrix.cols}) {
      matches.emplace_back(scheme, IntegerPacking{scheme.bits});
    }
  }
  const auto ambiguous = [&] {
    return packed && absl::c_any_of(matches, [&](const auto& match) {
             return match.second != matches[0].second;
           });
  };
  if (ambiguous() && config.pads_words) {
    std::erase_if(matches, [&](const auto& match) {
      return 32 % match.second.bits != 0 && match.second.pads_words != *config.pads_words;
    });
  }
  if (matches.empty() || ambiguous()) {
    return absl::InvalidArgumentError(matrix.values.Describe(absl::StrCat(
        "no single bit width and packing among the compressed-tensors config_groups in ",
        kConfigFile, " stores a ", ShapeText({matrix.rows, matrix.cols}), " matrix that way",
        ambiguous() && !config.pads_words
            ? R"(. Add the compressed-tensors "version" that wrote it to quantization_config)"
            : "")));
  }
  matrix.bits = matches[0].second.bits;
  matrix.pads_words = matches[0].second.pads_words;
  std::vector<IntegerScheme> schemes;
  schemes.reserve(matches.size());
  for (const auto& [scheme, packing] : matches) schemes.push_back(scheme);
  return schemes;
}

absl::Status FindZeroPoint(ModuleTensors& module, StoredMatrix& matrix) {
  ASSIGN_OR_RETURN(matrix.zero_point, module.Get("weight_zero_point"));
  const StoredTensor& zero_point = *matrix.zero_point;
  RETURN_IF_ERROR(ExpectDType(zero_point, {"I8", "I32"}));
  if (zero_point.dtype == "I8") return ExpectShape(zero_point, matrix.scale->shape);
  if (matrix.declared_symmetric || matrix.encoding != Encoding::kPackedInt) {
    return absl::InvalidArgumentError(zero_point.Describe(absl::StrCat(
        "a packed zero point needs packed weights that ", kConfigFile, " calls asymmetric")));
  }
  return ExpectShape(zero_point,
                     {matrix.packing().Words(matrix.scale_rows()), matrix.scale_cols()});
}

absl::Status FindIntegerTensors(ModuleTensors& module, const QuantizationConfig& config,
                                StoredMatrix& matrix) {
  matrix.encoding = matrix.values.dtype == "I8" ? Encoding::kInt8 : Encoding::kPackedInt;
  ASSIGN_OR_RETURN(const std::vector<IntegerScheme> schemes, ChoosePacking(config, matrix));
  std::vector<ScaleBlock> blocks;
  for (const IntegerScheme& scheme : schemes) absl::c_copy(scheme.blocks, back_inserter(blocks));
  RETURN_IF_ERROR(FindScale(module, FloatDTypes(), matrix));
  RETURN_IF_ERROR(ChooseBlock(blocks, matrix));

  const auto symmetric = [](const IntegerScheme& scheme) { return scheme.symmetric; };
  matrix.declared_symmetric = absl::c_all_of(schemes, symmetric);
  if (module.Has("weight_zero_point") || absl::c_none_of(schemes, symmetric)) {
    RETURN_IF_ERROR(FindZeroPoint(module, matrix));
  }
  const auto reorders = [](const IntegerScheme& scheme) { return scheme.reorders_columns; };
  if (module.Has("weight_g_idx") || absl::c_all_of(schemes, reorders)) {
    ASSIGN_OR_RETURN(matrix.group_of_column,
                     GetChecked(module, "weight_g_idx", {"I32", "I64"}, {matrix.cols}));
  }
  if (module.Has("weight_shape")) {
    ASSIGN_OR_RETURN(matrix.declared_shape,
                     GetChecked(module, "weight_shape", {"I32", "I64"}, {2}));
  }
  return absl::OkStatus();
}

// The bit width is taken from the shape, since a config may override it for any module.
absl::Status FindQweight(ModuleTensors& module, StoredMatrix& matrix) {
  ASSIGN_OR_RETURN(matrix.values, module.Get("qweight"));
  RETURN_IF_ERROR(ExpectDType(matrix.values, {"I32"}));
  const bool is_awq = matrix.qweight == QweightLayout::kAwq;
  for (int bits = 1; bits <= 8; ++bits) {
    const Shape shape = is_awq ? Shape{matrix.cols, matrix.rows * bits / 32}
                               : Shape{matrix.cols * bits / 32, matrix.rows};
    const bool whole_words =
        matrix.rows * bits % 32 == 0 && (is_awq || matrix.cols * bits % 32 == 0);
    if (!whole_words || matrix.values.shape != shape) continue;
    matrix.bits = bits;
    if (bits == 4 || (!is_awq && (bits == 2 || bits == 3 || bits == 8))) return absl::OkStatus();
    return UnsupportedFormat(matrix.values.Describe("its matrix"),
                             absl::StrCat(bits, "-bit ", is_awq ? "AWQ" : "GPTQ"));
  }
  return absl::InvalidArgumentError(matrix.values.Describe(absl::StrCat(
      "the sizes in ", kConfigFile, " need ",
      is_awq ? absl::StrCat("[", matrix.cols, ", ", matrix.rows, " / 8] in AWQ")
             : absl::StrCat("[", matrix.cols, " * bits / 32, ", matrix.rows, "] in GPTQ"),
      ", with whole words of zero points")));
}

absl::Status FindQweightScales(ModuleTensors& module, const QweightScheme& scheme,
                               StoredMatrix& matrix) {
  ASSIGN_OR_RETURN(matrix.scale, module.Get("scales"));
  RETURN_IF_ERROR(ExpectDType(*matrix.scale, FloatDTypes()));
  std::set<int64_t> sizes = {matrix.cols};
  for (const int64_t size : scheme.group_sizes) sizes.insert(std::min(size, matrix.cols));
  const std::string declared = absl::StrJoin(sizes, " or ");
  std::erase_if(sizes, [&](int64_t size) {
    return matrix.scale->shape != Shape{CeilDiv(matrix.cols, size), matrix.rows};
  });
  if (sizes.size() != 1) {
    return absl::InvalidArgumentError(matrix.scale->Describe(
        absl::StrCat("the sizes in ", kConfigFile, " need [groups, ", matrix.rows,
                     "] for groups of ", declared, " among ", matrix.cols, " inputs",
                     sizes.empty() ? "" : ", and more than one of these fits")));
  }
  matrix.block = {1, *sizes.begin()};
  return absl::OkStatus();
}

absl::Status FindQweightTensors(ModuleTensors& module, const QweightScheme& scheme,
                                StoredMatrix& matrix) {
  matrix.encoding = Encoding::kTransposedInt;
  matrix.qweight = scheme.layout;
  matrix.declared_symmetric = scheme.symmetric;
  RETURN_IF_ERROR(FindQweight(module, matrix));
  RETURN_IF_ERROR(FindQweightScales(module, scheme, matrix));
  const bool is_awq = scheme.layout == QweightLayout::kAwq;
  if (module.Has("qzeros") || !is_awq || !scheme.symmetric) {
    ASSIGN_OR_RETURN(matrix.zero_point,
                     GetChecked(module, "qzeros", {"I32"},
                                {matrix.scale_cols(), matrix.packing().Words(matrix.rows)}));
  }
  if (is_awq) return absl::OkStatus();
  if (module.Has("g_idx") || (scheme.reorders_columns && matrix.scale_cols() > 1)) {
    ASSIGN_OR_RETURN(matrix.group_of_column,
                     GetChecked(module, "g_idx", {"I32", "I64"}, {matrix.cols}));
  }
  if (module.Has("bias")) {
    ASSIGN_OR_RETURN(matrix.zero_bias, GetChecked(module, "bias", FloatDTypes(), {matrix.rows}));
  }
  return absl::OkStatus();
}

absl::Status FindWeightTensors(ModuleTensors& module, const QuantizationConfig& config,
                               StoredMatrix& matrix) {
  if (module.Has("qweight")) {
    RETURN_IF_ERROR(config.qweight_scheme.status());
    return FindQweightTensors(module, *config.qweight_scheme, matrix);
  }
  const bool packed = module.Has("weight_packed");
  ASSIGN_OR_RETURN(matrix.values, module.Get(packed ? "weight_packed" : "weight"));
  RETURN_IF_ERROR(
      ExpectDType(matrix.values, packed ? DTypes{"I32", "U8"}
                                        : DTypes{"BF16", "F16", "F32", kFp8DType, "I8", "U8"}));
  const std::string& dtype = matrix.values.dtype;
  if (ParseDType(dtype)) return ExpectShape(matrix.values, {matrix.rows, matrix.cols});
  if (dtype == kFp8DType) return FindFp8Tensors(module, config, matrix);
  if (dtype == "U8") return FindNvfp4Tensors(module, packed, matrix);
  return FindIntegerTensors(module, config, matrix);
}

// `matrix` comes with its size.
absl::StatusOr<StoredMatrix> FindAllTensors(ModuleTensors& module, const QuantizationConfig& config,
                                            StoredMatrix matrix) {
  RETURN_IF_ERROR(module.RejectUnsupportedFormats());
  RETURN_IF_ERROR(FindWeightTensors(module, config, matrix));
  RETURN_IF_ERROR(module.RejectUnusedParameters());
  return matrix;
}

}  // namespace

std::vector<StoredTensor> StoredMatrix::Tensors() const {
  std::vector<StoredTensor> tensors = {values};
  for (const auto* tensor :
       {&scale, &global_scale, &zero_point, &group_of_column, &declared_shape, &zero_bias}) {
    if (*tensor) tensors.push_back(**tensor);
  }
  return tensors;
}

absl::StatusOr<StoredMatrix> FindMatrix(TensorIndex& index, const std::string& module, int64_t rows,
                                        int64_t cols, const QuantizationConfig& quantization) {
  ModuleTensors parameters(index, module);
  return FindAllTensors(parameters, quantization, {.rows = rows, .cols = cols});
}

absl::StatusOr<StoredStack> FindStack(TensorIndex& index, const std::string& name, int64_t count,
                                      int64_t rows, int64_t cols, bool halves,
                                      const QuantizationConfig& quantization) {
  StoredStack stack;
  for (int64_t slice = 0; slice < count; ++slice) {
    ModuleTensors parameters(index, name, ModuleTensors::Slice{slice, count});
    ASSIGN_OR_RETURN(stack.matrices.emplace_back(),
                     FindAllTensors(parameters, quantization,
                                    {.rows = rows, .cols = cols, .has_halves = halves}));
    if (slice > 0) continue;
    for (const auto& [tensor_name, tensor] : parameters.stacks()) stack.tensors.push_back(tensor);
  }
  return stack;
}

absl::StatusOr<StoredRouter> FindRouter(TensorIndex& index, const std::string& module,
                                        int64_t experts, int64_t hidden) {
  ModuleTensors parameters(index, module);
  RETURN_IF_ERROR(parameters.RejectUnsupportedFormats());
  if (parameters.Has("weight_scale") || parameters.Has("weight_scale_inv") ||
      parameters.Has("qweight")) {
    return absl::UnimplementedError(absl::StrCat(
        index.name(), ": the router ", module,
        " is quantized, which is not supported; use a release that keeps it in BF16, F16 or F32"));
  }
  StoredRouter router;
  ASSIGN_OR_RETURN(router.matrix,
                   GetChecked(parameters, "weight", FloatDTypes(), {experts, hidden}));
  ASSIGN_OR_RETURN(router.bias,
                   GetChecked(parameters, "e_score_correction_bias", FloatDTypes(), {experts}));
  RETURN_IF_ERROR(parameters.RejectUnusedParameters());
  return router;
}

absl::StatusOr<StoredTensor> FindNorm(TensorIndex& index, const std::string& module, int64_t size) {
  ModuleTensors parameters(index, module);
  RETURN_IF_ERROR(parameters.RejectUnsupportedFormats());
  ASSIGN_OR_RETURN(StoredTensor weight, GetChecked(parameters, "weight", FloatDTypes(), {size}));
  RETURN_IF_ERROR(parameters.RejectUnusedParameters());
  return weight;
}

}  // namespace glm_offload
