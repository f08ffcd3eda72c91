// A direct connection: our client's tensors on a plain socket to the server's gRPC port.
//
// The client sends the preface and the server repeats it. TLS starts then, if it is on. The rest
// are frames: a DirectHello, then ForwardDenseRequests, each answered by a SharedMemoryReply. A
// frame is the size of a message and of a tensor's data, as 32-bit little-endian numbers, and then
// the two.
#pragma once

#include <google/protobuf/message_lite.h>

#include "absl/status/statusor.h"
#include "wire/byte_stream.h"

namespace glm_offload::wire {

// No HTTP or TLS connection starts with this byte. A proxy that expects one of them gets more than
// HTTP/2's preface and a whole HTTP/1 header, so it refuses at once.
inline constexpr absl::string_view kDirectPreface = "\x7fglm-offload direct connection 1\r\n\r\n";

// Sets a new connection's options.
void TuneDirectSocket(const FileDescriptor& socket);

absl::Status WritePreface(ByteStream& stream, CallDeadline& deadline);
absl::Status ReadPreface(ByteStream& stream, CallDeadline& deadline);

absl::Status WriteFrame(ByteStream& stream, const google::protobuf::MessageLite& message,
                        ByteStream::Bytes data, CallDeadline& deadline);
// Returns the size of the data, which the stream has next.
absl::StatusOr<size_t> ReadFrame(ByteStream& stream, google::protobuf::MessageLite& message,
                                 CallDeadline& deadline);

}  // namespace glm_offload::wire
