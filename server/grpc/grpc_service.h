#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "engine/server_state.h"
#include "server/api/method.h"
#include "server/grpc/unread_replies.h"

namespace glm_offload {

// What all calls share. It must outlast the services.
struct ServiceContext {
  Keyring& keyring;
  ServerState& state;
  Reporter& reporter;
  UnreadReplies unread_replies;
};

std::unique_ptr<grpc::Service> NewGrpcService(Api api, ServiceContext& context);

}  // namespace glm_offload
