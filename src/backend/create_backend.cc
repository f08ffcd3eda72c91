#include "backend/create_backend.h"

#include <dlfcn.h>
#include <spdlog/spdlog.h>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/module.h"

namespace glm_offload {
namespace {

// A module, so that one binary starts on hosts without CUDA's libraries. It is found through the
// executable's run path, and never unloaded.
void* FindInCudaModule(const char* name) {
  void* module = dlopen("libglm_offload_cuda.so", RTLD_NOW | RTLD_LOCAL);
  return module == nullptr ? nullptr : dlsym(module, name);
}

absl::StatusOr<Backend> LoadCudaBackend(int ordinal, const Model& model,
                                        const BackendOptions& options) {
  void* entry = FindInCudaModule("GlmOffloadCreateCudaBackend");
  if (entry == nullptr) {
    return absl::NotFoundError(absl::StrCat("the CUDA backend cannot be loaded: ", dlerror()));
  }
  absl::StatusOr<Backend> backend;
  reinterpret_cast<decltype(&GlmOffloadCreateCudaBackend)>(entry)(ordinal, model, options, backend);
  return backend;
}

}  // namespace

absl::StatusOr<Backend> CreateBackend(const std::string& device, const Model& model,
                                      const BackendOptions& options) {
  if (device == "cpu") return CreateCpuBackend(model, options);
  if (device == "cuda") return LoadCudaBackend(0, model, options);
  if (device == "auto") {
    auto backend = LoadCudaBackend(0, model, options);
    if (!absl::IsNotFound(backend.status())) return backend;
    spdlog::warn("using the CPU: {}", std::string(backend.status().message()));
    return CreateCpuBackend(model, options);
  }
  absl::string_view number = device;
  int ordinal = 0;
  if (absl::ConsumePrefix(&number, "cuda:") && absl::SimpleAtoi(number, &ordinal) && ordinal >= 0) {
    return LoadCudaBackend(ordinal, model, options);
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "expected the device to be auto, cpu, cuda or cuda:N, got \"", absl::CEscape(device), "\""));
}

DeviceKind FindDeviceKind() {
  absl::StatusOr<bool> hopper;
  if (void* entry = FindInCudaModule("GlmOffloadIsHopper")) {
    reinterpret_cast<decltype(&GlmOffloadIsHopper)>(entry)(0, hopper);
  }
  if (!hopper.ok()) return DeviceKind::kCpu;
  return *hopper ? DeviceKind::kHopper : DeviceKind::kOtherGpu;
}

}  // namespace glm_offload
