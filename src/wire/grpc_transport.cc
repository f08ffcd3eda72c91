#include "wire/grpc_transport.h"

#include <grpc/grpc.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <cstring>
#include <future>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "base/file_descriptor.h"
#include "base/status_macros.h"
#include "base/thread.h"

namespace glm_offload::wire {
namespace {

absl::Status CheckResources(Role role) {
  const int needed = role == Role::kServer ? 16 : 8;
  std::vector<FileDescriptor> files;
  std::vector<std::jthread> threads;
  std::promise<void> end;  // Destroying it ends the threads.
  const auto wait = [ended = end.get_future().share()] { ended.wait(); };
  while (std::ssize(threads) < needed) {
    if (!files.emplace_back(eventfd(0, EFD_CLOEXEC)).valid()) {
      return absl::UnavailableError(absl::StrCat("cannot start gRPC: ", std::strerror(errno),
                                                 ". Check the limit on open files (ulimit -n)"));
    }
    absl::StatusOr<std::jthread> thread = StartThread("gRPC", wait);
    if (!thread.ok()) return absl::UnavailableError(thread.status().message());
    threads.push_back(*std::move(thread));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status InitializeGrpc(Role role) {
  if (grpc_is_initialized() == 0) RETURN_IF_ERROR(CheckResources(role));
  static std::once_flag once;
  std::call_once(once, grpc_init);
  return absl::OkStatus();
}

Received::Received(grpc::ByteBuffer& buffer) {
  buffer_.Swap(&buffer);
  // It fails only for a buffer that holds no message, which then parses as an empty one.
  static_cast<void>(buffer_.Dump(&slices_));
  pieces_.spans.reserve(slices_.size());
  for (const grpc::Slice& slice : slices_) {
    pieces_.spans.emplace_back(reinterpret_cast<const std::byte*>(slice.begin()), slice.size());
  }
}

grpc::ByteBuffer Assemble(const std::string& prefix, absl::Span<const std::byte> data,
                          std::shared_ptr<void> owner) {
  using Owner = std::shared_ptr<void>;
  const grpc::Slice slices[] = {
      grpc::Slice(prefix),
      grpc::Slice(
          const_cast<std::byte*>(data.data()), data.size(),
          [](void* share) { delete static_cast<Owner*>(share); }, new Owner(std::move(owner))),
  };
  return {slices, data.empty() ? 1U : 2U};
}

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace glm_offload::wire
