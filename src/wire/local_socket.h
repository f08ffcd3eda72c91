// The socket over which a caller on the server's host gets shared memory, and calls with it.
//
// Each packet is one protobuf message. The socket is abstract, so it needs no folder, and is
// reachable only within the server's network namespace.
#pragma once

#include <google/protobuf/message_lite.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/file_descriptor.h"

namespace glm_offload::wire {

// Where to listen, with SOCK_SEQPACKET. `name` gets a prefix, so it can be no other program's.
std::string LocalSocketTarget(const std::string& name);
// The socket does not block.
absl::StatusOr<FileDescriptor> ConnectLocally(const std::string& name);

// Each is false if the peer is gone or does not keep to the protocol.
bool SendPacket(const FileDescriptor& socket, const google::protobuf::MessageLite& message,
                const FileDescriptor* attachment = nullptr);
bool ReceivePacket(const FileDescriptor& socket, google::protobuf::MessageLite& message,
                   FileDescriptor* attachment = nullptr);

// A file of zeros in memory whose size nobody can change, so that no access to it can fault.
absl::StatusOr<FileDescriptor> CreateSealedMemory(int64_t bytes);
// Fails unless `file` is such a file.
absl::StatusOr<std::shared_ptr<std::byte>> MapSealedMemory(const FileDescriptor& file,
                                                           int64_t bytes);

}  // namespace glm_offload::wire
