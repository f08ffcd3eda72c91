#include "wire/local_socket.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <cerrno>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/socket_address.h"
#include "base/status_macros.h"

namespace glm_offload::wire {
namespace {

constexpr size_t kMaxPacketBytes = 8192;
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

// A packet, with room for one file.
struct Packet {
  Packet(void* bytes, size_t size, bool with_file) : data{bytes, size} {
    if (!with_file) return;
    header.msg_control = control;
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  iovec data;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1};
};

}  // namespace

std::string LocalSocketTarget(const std::string& name) {
  return absl::StrCat("unix-abstract:glm-offload-", name);
}

absl::StatusOr<FileDescriptor> ConnectLocally(const std::string& name) {
  ASSIGN_OR_RETURN(const SocketAddress address, ParseTarget(LocalSocketTarget(name)));
  FileDescriptor opened(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (opened.valid() && connect(opened.get(), address.get(), address.size) == 0) return opened;
  return absl::ErrnoToStatus(errno, "cannot open the socket for shared memory");
}

bool SendPacket(const FileDescriptor& socket, const google::protobuf::MessageLite& message,
                const FileDescriptor* attachment) {
  std::string bytes = message.SerializeAsString();
  Packet packet(bytes.data(), bytes.size(), attachment != nullptr);
  if (cmsghdr* rights = CMSG_FIRSTHDR(&packet.header)) {
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    const int file = attachment->get();
    std::memcpy(CMSG_DATA(rights), &file, sizeof(file));
  }
  return bytes.size() <= kMaxPacketBytes && sendmsg(socket.get(), &packet.header, MSG_NOSIGNAL) > 0;
}

bool ReceivePacket(const FileDescriptor& socket, google::protobuf::MessageLite& message,
                   FileDescriptor* attachment) {
  char bytes[kMaxPacketBytes];
  Packet packet(bytes, sizeof(bytes), attachment != nullptr);
  const ssize_t size = recvmsg(socket.get(), &packet.header, MSG_CMSG_CLOEXEC);
  if (size < 0) return false;
  if (cmsghdr* rights = CMSG_FIRSTHDR(&packet.header); rights && rights->cmsg_type == SCM_RIGHTS) {
    int file = -1;
    std::memcpy(&file, CMSG_DATA(rights), sizeof(file));
    *attachment = FileDescriptor(file);
  }
  return size > 0 && (packet.header.msg_flags & MSG_TRUNC) == 0 &&
         message.ParseFromArray(bytes, static_cast<int>(size));
}

absl::StatusOr<FileDescriptor> CreateSealedMemory(int64_t bytes) {
  FileDescriptor file(memfd_create("glm-offload", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.valid() || ftruncate(file.get(), bytes) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, kSeals) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create shared memory");
  }
  return file;
}

absl::StatusOr<std::shared_ptr<std::byte>> MapSealedMemory(const FileDescriptor& file,
                                                           int64_t bytes) {
  struct stat facts {};
  struct statfs kind {};
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & kSeals) != kSeals || fstat(file.get(), &facts) != 0 ||
      facts.st_size < bytes || fstatfs(file.get(), &kind) != 0 || kind.f_type != TMPFS_MAGIC) {
    // Huge pages can run out, and then an access would fault.
    return absl::FailedPreconditionError(
        "the shared memory is too small, not sealed or of huge pages");
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map shared memory");
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(memory),
                                    [bytes](std::byte* start) { munmap(start, bytes); });
}

}  // namespace glm_offload::wire
