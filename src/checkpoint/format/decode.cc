#include "checkpoint/format/decode.h"

#include <algorithm>
#include <cmath>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "checkpoint/format/row_major_codes.h"
#include "checkpoint/format/transposed_band.h"
#include "checkpoint/format/transposed_codes.h"
#include "checkpoint/format/unpack.h"
#include "checkpoint/io/text.h"
#include "model/fp8_decode.h"
#include "tensor/convert.h"

namespace glm_offload {
namespace {

constexpr int kMaxInt4ZeroPoint = 16;

ScaleType ScaleTypeOf(const StoredTensor& scale) {
  if (scale.dtype == kFp8DType) return ScaleType::kE4m3;
  if (scale.dtype == "BF16") return ScaleType::kBf16;
  return scale.dtype == "F16" ? ScaleType::kF16 : ScaleType::kF32;
}

StoredFormat FormatOf(const StoredMatrix& stored) {
  if (stored.encoding == Encoding::kFloat) return {absl::AsciiStrToLower(stored.values.dtype)};
  const std::string type = stored.encoding == Encoding::kFp8     ? "fp8"
                           : stored.encoding == Encoding::kNvfp4 ? "nvfp4"
                                                                 : absl::StrCat("int", stored.bits);
  return {type, stored.block.rows, stored.block.cols};
}

// As far as the config and the headers tell. The values of the small tensors have the last word.
GroupedLayout DeclaredLayoutOf(const StoredMatrix& stored) {
  return {CodeTypeOf(stored), stored.block.cols, ScaleTypeOf(*stored.scale),
          stored.zero_point && !stored.declared_symmetric};
}

// Nothing unless each group but the last has `group_cols` columns.
std::optional<std::vector<int32_t>> ColumnsByGroup(const std::vector<int64_t>& group_of_column,
                                                   int64_t group_cols) {
  const int64_t cols = std::ssize(group_of_column);
  std::vector<int32_t> order(cols);
  std::vector<int64_t> filled(CeilDiv(cols, group_cols));
  for (int32_t col = 0; const int64_t group : group_of_column) {
    const int64_t place = group * group_cols + filled[group]++;
    if (filled[group] > group_cols || place >= cols) return std::nullopt;
    order[place] = col++;
  }
  return order;
}

// Replaces each row of `values` with these of its elements, unless there are none.
template <typename Element>
void PickColumns(const std::vector<int32_t>& columns, int64_t rows, std::vector<Element>& values) {
  if (columns.empty() || values.empty()) return;
  const int64_t width = std::ssize(values) / rows;
  std::vector<Element> picked(rows * columns.size());
  Element* out = picked.data();
  for (int64_t row = 0; row < rows; ++row) {
    const Element* in = &values[row * width];
#pragma GCC unroll 8
    for (const int32_t column : columns) *out++ = in[column];
  }
  values = std::move(picked);
}

// A run of a stored matrix's rows.
class RowRange : public WeightMatrix {
 public:
  RowRange(const StoredMatrix& stored, int64_t first_row, int64_t rows)
      : WeightMatrix(rows, stored.cols), stored_(stored), first_row_(first_row) {}

  // Reads and checks the small tensors.
  virtual absl::Status Prepare() { return absl::OkStatus(); }

  StoredFormat stored_format() const final { return FormatOf(stored_); }

 protected:
  const StoredMatrix& stored() const { return stored_; }
  int64_t StoredRow(int64_t row) const { return first_row_ + row; }
  int64_t row_bytes() const { return stored_.values.size / stored_.rows; }

  absl::Status CheckRows(int64_t row, int64_t elements) const {
    if (row < 0 || elements < 0 || elements % cols() != 0 || elements / cols() > rows() - row) {
      return absl::OutOfRangeError(stored_.values.Describe(
          absl::StrCat(elements, " elements from row ", row, " are not whole rows of it")));
    }
    return absl::OkStatus();
  }

  // Reads the rows that hold `elements` weights, as they are stored.
  absl::Status ReadRaw(int64_t row, int64_t elements, void* out) const {
    RETURN_IF_ERROR(CheckRows(row, elements));
    return stored_.values.Read(StoredRow(row) * row_bytes(), elements / cols() * row_bytes(), out);
  }

  absl::StatusOr<Bytes> ReadRaw(int64_t row, int64_t elements) const {
    Bytes raw = std::make_unique_for_overwrite<uint8_t[]>(elements / cols() * row_bytes());
    RETURN_IF_ERROR(ReadRaw(row, elements, raw.get()));
    return raw;
  }

 private:
  StoredMatrix stored_;
  int64_t first_row_;
};

class FloatRows final : public RowRange {
 public:
  using RowRange::RowRange;

  absl::Status ReadRows(int64_t first_row, absl::Span<Bf16> out) const override {
    const DType dtype = *ParseDType(stored().values.dtype);
    if (dtype == DType::kBf16) return ReadRaw(first_row, std::ssize(out), out.data());
    ASSIGN_OR_RETURN(const Bytes raw, ReadRaw(first_row, std::ssize(out)));
    ConvertToBf16(dtype, raw.get(), out);
    return absl::OkStatus();
  }
};

class Fp8Rows final : public RowRange, public Fp8Matrix {
 public:
  using RowRange::RowRange;

  absl::Status Prepare() override {
    if (const auto& zero_point = stored().zero_point) {
      ASSIGN_OR_RETURN(const std::string bytes, zero_point->ReadAll());
      if (bytes.find_first_not_of('\0') != std::string::npos) {
        return absl::UnimplementedError(zero_point->Describe("asymmetric FP8 is not supported"));
      }
    }
    ASSIGN_OR_RETURN(scales_, ReadFiniteFloats(*stored().scale));
    return absl::OkStatus();
  }

  absl::Status ReadRows(int64_t first_row, absl::Span<Bf16> out) const override {
    ASSIGN_OR_RETURN(const Bytes codes, ReadRaw(first_row, std::ssize(out)));
    DecodeFp8Rows(*this, first_row, codes.get(), out);
    return absl::OkStatus();
  }

  const Fp8Matrix* fp8() const override { return this; }

  absl::Status ReadCodes(int64_t first_row, absl::Span<uint8_t> out) const override {
    return ReadRaw(first_row, std::ssize(out), out.data());
  }

  float Scale(int64_t row, int64_t col) const override {
    const ScaleBlock block = stored().block;
    return scales_[StoredRow(row) / block.rows * scale_cols_ + col / block.cols];
  }

  int64_t cols_per_scale() const override { return stored().block.cols; }

 private:
  const int64_t scale_cols_ = stored().scale_cols();
  std::vector<float> scales_;
};

// Integers and NVFP4. Their scales can be an eighth of the weights' size, so they too stay on disk.
class GroupedRange final : public RowRange, public GroupedMatrix {
 public:
  using RowRange::RowRange;

  absl::Status Prepare() override {
    RETURN_IF_ERROR(CheckDeclaredShape());
    RETURN_IF_ERROR(CheckBias());
    if (stored().encoding == Encoding::kTransposedInt) {
      transposed_ = std::make_unique<TransposedCodes>(stored(), StoredRow(0), rows());
    }
    layout_ = DeclaredLayoutOf(stored());
    RETURN_IF_ERROR(ReadGlobalScale());
    RETURN_IF_ERROR(InspectZeroPoints());
    return ReadColumnGroups();
  }

  absl::Status ReadRows(int64_t first_row, absl::Span<Bf16> out) const override {
    RETURN_IF_ERROR(CheckRows(first_row, std::ssize(out)));
    GroupedRows codes;
    RETURN_IF_ERROR(ReadGroupedRows(first_row, std::ssize(out) / cols(), codes));
    DecodeGroupedRows(layout_, codes, cols(), out);
    return absl::OkStatus();
  }

  const GroupedMatrix* grouped() const override { return suits_kernels_ ? this : nullptr; }
  const GroupedLayout& layout() const override { return layout_; }

  absl::Status ReadGroupedRows(int64_t first_row, int64_t count, GroupedRows& out) const override {
    RETURN_IF_ERROR(CheckRows(first_row, count * cols()));
    const int64_t groups = count * stored().scale_cols();
    out.codes.resize(count * cols());
    out.scales.resize(groups);
    out.zero_points.resize(layout_.has_zero_points ? groups : 0);
    if (count == 0) return absl::OkStatus();
    RETURN_IF_ERROR(transposed_ ? transposed_->Read(StoredRow(first_row), count, out)
                                : ReadRowMajorCodes(stored(), StoredRow(first_row), count, out));
    PickColumns(layout_.column_order, count, out.codes);
    PickColumns(uneven_groups_, count, out.scales);
    PickColumns(uneven_groups_, count, out.zero_points);
    return absl::OkStatus();
  }

 private:
  absl::Status CheckDeclaredShape() const {
    const auto& tensor = stored().declared_shape;
    if (!tensor) return absl::OkStatus();
    const std::vector<int64_t> expected = {stored().rows, cols()};
    ASSIGN_OR_RETURN(const std::vector<int64_t> declared, ReadIntegers(*tensor));
    if (declared == expected) return absl::OkStatus();
    return absl::InvalidArgumentError(
        tensor->Describe(absl::StrCat("it holds ", ShapeText(declared), " but the sizes in ",
                                      kConfigFile, " need ", ShapeText(expected))));
  }

  absl::Status CheckBias() const {
    const auto& tensor = stored().zero_bias;
    if (!tensor) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<float> bias, ReadFiniteFloats(*tensor));
    if (absl::c_count(bias, 0.0F) == std::ssize(bias)) return absl::OkStatus();
    return absl::UnimplementedError(tensor->Describe("a bias is not supported unless it is zero"));
  }

  absl::Status ReadGlobalScale() {
    const auto& tensor = stored().global_scale;
    if (!tensor) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<float> scale, ReadFiniteFloats(*tensor));
    if (scale[0] <= 0) return absl::DataLossError(tensor->Describe("it must be positive"));
    layout_.global_scale = stored().divides_by_global_scale ? 1 / scale[0] : scale[0];
    if (stored().divides_by_global_scale) layout_.global_divisor = scale[0];
    suits_kernels_ &= std::isnormal(layout_.global_scale);
    return absl::OkStatus();
  }

  absl::Status InspectZeroPoints() {
    const auto& tensor = stored().zero_point;
    layout_.has_zero_points = tensor.has_value();
    if (tensor && transposed_) return InspectQzeros();
    if (!tensor || tensor->dtype != "I8") return absl::OkStatus();
    // Symmetric releases have saved these too, and nothing limits them to the codes' range.
    ASSIGN_OR_RETURN(const std::string bytes, tensor->ReadAll());
    int largest = 0;
    for (const char byte : bytes) largest = std::max(largest, std::abs(static_cast<int8_t>(byte)));
    layout_.has_zero_points = largest > 0;
    suits_kernels_ &= layout_.code_type == CodeType::kInt8 || largest <= kMaxInt4ZeroPoint;
    return absl::OkStatus();
  }

  absl::Status InspectQzeros() {
    ASSIGN_OR_RETURN(const std::optional<int> common, ReadCommonZeroPoint(stored()));
    layout_.has_zero_points = common != 0;
    // Kernels that trust `sym` never read qzeros, so such a release can look sound elsewhere.
    if (stored().declared_symmetric && common && stored().qweight != QweightLayout::kAwq &&
        *common == (stored().qweight == QweightLayout::kGptqV1 ? 1 : -1)) {
      return absl::InvalidArgumentError(stored().zero_point->Describe(absl::StrCat(
          "every zero point is one away from the middle, although the config says sym. Set its "
          "checkpoint_format to ",
          *common == 1 ? "gptq_v2" : "gptq")));
    }
    return absl::OkStatus();
  }

  absl::Status ReadColumnGroups() {
    const auto& tensor = stored().group_of_column;
    if (!tensor) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<int64_t> groups, ReadIntegers(*tensor));
    // compressed-tensors fills the tensor with -1 until it has reordered the columns.
    if (absl::c_count(groups, -1) == cols()) return absl::OkStatus();
    for (const int64_t group : groups) {
      if (group < 0 || group >= stored().scale_cols()) {
        return absl::DataLossError(tensor->Describe(
            absl::StrCat("it names group ", group, " of ", stored().scale_cols())));
      }
    }
    if (auto order = ColumnsByGroup(groups, layout_.group_cols)) {
      if (!absl::c_is_sorted(*order)) layout_.column_order = *std::move(order);
    } else {
      uneven_groups_.assign(groups.begin(), groups.end());
      layout_.group_cols = 1;
      suits_kernels_ = false;
    }
    return absl::OkStatus();
  }

  GroupedLayout layout_;
  std::unique_ptr<TransposedCodes> transposed_;
  bool suits_kernels_ = true;
  // Each column's group, if the groups differ in size. Every column then gets a scale of its own.
  std::vector<int32_t> uneven_groups_;
};

class MatrixOutline final : public WeightMatrix, public Fp8Matrix, public GroupedMatrix {
 public:
  MatrixOutline(const StoredMatrix& stored, int64_t rows)
      : WeightMatrix(rows, stored.cols), encoding_(stored.encoding), format_(FormatOf(stored)) {
    if (grouped() != nullptr) layout_ = DeclaredLayoutOf(stored);
  }

  StoredFormat stored_format() const override { return format_; }
  const Fp8Matrix* fp8() const override { return encoding_ == Encoding::kFp8 ? this : nullptr; }
  const GroupedMatrix* grouped() const override {
    return encoding_ == Encoding::kFloat || encoding_ == Encoding::kFp8 ? nullptr : this;
  }
  int64_t cols_per_scale() const override { return format_.block_cols; }
  const GroupedLayout& layout() const override { return layout_; }

  absl::Status ReadRows(int64_t, absl::Span<Bf16>) const override { return NoValues(); }
  absl::Status ReadCodes(int64_t, absl::Span<uint8_t>) const override { return NoValues(); }
  absl::Status ReadGroupedRows(int64_t, int64_t, GroupedRows&) const override { return NoValues(); }
  float Scale(int64_t, int64_t) const override { return NAN; }

 private:
  static absl::Status NoValues() {
    return absl::FailedPreconditionError("the outline of a matrix has no values");
  }

  Encoding encoding_;
  StoredFormat format_;
  GroupedLayout layout_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WeightMatrix>> OpenMatrix(const StoredMatrix& stored,
                                                         int64_t first_row, int64_t rows) {
  std::unique_ptr<RowRange> matrix;
  if (stored.encoding == Encoding::kFloat) {
    matrix = std::make_unique<FloatRows>(stored, first_row, rows);
  } else if (stored.encoding == Encoding::kFp8) {
    matrix = std::make_unique<Fp8Rows>(stored, first_row, rows);
  } else {
    matrix = std::make_unique<GroupedRange>(stored, first_row, rows);
  }
  RETURN_IF_ERROR(matrix->Prepare());
  return matrix;
}

absl::StatusOr<std::unique_ptr<WeightMatrix>> OutlineMatrix(const StoredMatrix& stored,
                                                            int64_t /*first_row*/, int64_t rows) {
  return std::make_unique<MatrixOutline>(stored, rows);
}

}  // namespace glm_offload
