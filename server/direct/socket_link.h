#pragma once

#include "server/direct/link.h"
#include "wire/tls_context.h"

namespace glm_offload {

// Whether what has arrived on a new connection is the start of wire/direct_protocol.h.
bool IsDirectConnection(const FileDescriptor& socket);

// Speaks that protocol. `tls` may be null. A caller that neither sends the rest of a request nor
// takes its reply for `stall_limit` is disconnected, since it holds room in the queue.
std::unique_ptr<Link> NewSocketLink(FileDescriptor socket, Keyring& keyring, wire::TlsContext* tls,
                                    absl::Duration stall_limit);

}  // namespace glm_offload
