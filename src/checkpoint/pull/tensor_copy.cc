#include "checkpoint/pull/tensor_copy.h"

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace glm_offload {
namespace {

namespace fs = std::filesystem;

absl::Status CopyRanges(const SequentialRead& read, Progress* progress) {
  auto range = read.begin();
  int64_t written = 0;  // Of `range`.
  std::string block;
  const auto distribute = [&](int64_t offset, absl::string_view bytes) {
    while (range != read.end()) {
      const int64_t next = range->source_offset + written + std::ssize(block) - offset;
      if (next >= std::ssize(bytes)) break;
      const int64_t size = std::min(range->writer->block_size(), range->size - written);
      absl::StrAppend(&block, bytes.substr(next, size - block.size()));
      if (std::ssize(block) < size) break;
      RETURN_IF_ERROR(range->writer->WriteBlock(*range, written, block));
      if (progress != nullptr) progress->Add(size);
      block.clear();
      written += size;
      if (written == range->size) {
        ++range;
        written = 0;
      }
    }
    return absl::OkStatus();
  };
  const int64_t start = read.front().source_offset;
  return read.front().source->Stream(start, read.back().source_end() - start, distribute);
}

// By the name of the file that they are to become.
std::map<std::string, std::vector<fs::path>> FindPartialFiles(const fs::path& folder) {
  std::map<std::string, std::vector<fs::path>> found;
  for (const std::string& file : Folder(folder).List()) {
    if (!absl::EndsWith(file, kPartialSuffix)) continue;
    found[file.substr(0, file.find('.', file.find('.') + 1))].push_back(folder / file);
  }
  return found;
}

}  // namespace

TensorCopy::TensorCopy(const Destination& destination)
    : destination_(destination), partial_files_(FindPartialFiles(destination.folder)) {}

absl::StatusOr<int64_t> TensorCopy::Add(const std::string& file,
                                        std::vector<StoredTensor> tensors) {
  ASSIGN_OR_RETURN(auto writer, LayerWriter::Open({destination_.folder / file, destination_.origin,
                                                   destination_.exclusive, partial_files_[file]},
                                                  std::move(tensors), pool_));
  const LayerWriter& added = *writers_.emplace_back(std::move(writer));
  missing_bytes_ += added.missing_bytes();
  // The index, which has an entry for each tensor, is smaller than the headers.
  return added.missing().empty() ? 0 : added.missing_bytes() + 2 * added.header_bytes();
}

absl::Status TensorCopy::Run(Progress* progress) {
  std::vector<LayerWriter::Range> ranges;
  for (const auto& writer : writers_) {
    RETURN_IF_ERROR(writer->Start());
    absl::c_copy(writer->missing(), std::back_inserter(ranges));
  }
  const std::vector<SequentialRead> reads = PlanReads(ranges);
  RETURN_IF_ERROR(pool_.TryForEach(
      std::ssize(reads), [&](int64_t read, int) { return CopyRanges(reads[read], progress); }));
  for (const auto& writer : writers_) RETURN_IF_ERROR(writer->Finish());
  return absl::OkStatus();
}

}  // namespace glm_offload
