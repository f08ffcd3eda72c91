// The entry point of the CUDA module.
#pragma once

#include "backend/backend.h"
#include "model/model.h"

extern "C" void GlmOffloadCreateCudaBackend(int ordinal, const glm_offload::Model& model,
                                            const glm_offload::BackendOptions& options,
                                            absl::StatusOr<glm_offload::Backend>& backend);

// NOT_FOUND if there is no such GPU that the backend can use.
extern "C" void GlmOffloadIsHopper(int ordinal, absl::StatusOr<bool>& hopper);
