// Takes the CUDA driver's place for HeldBackend's regions, whose handle is a host address.
#include <cstdlib>
#include <cstring>

struct IpcHandle {
  char bytes[64];
};

extern "C" {

int cuIpcOpenMemHandle_v2(void** data, IpcHandle handle, unsigned /*flags*/) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  *data = reinterpret_cast<void*>(std::strtoull(handle.bytes, nullptr, 10));
  return 0;
}

int cuMemcpy(void* to, const void* from, size_t bytes) {
  std::memcpy(to, from, bytes);
  return 0;
}

int cuInit(unsigned) { return 0; }
int cuDeviceGetByPCIBusId(int*, const char*) { return 0; }
int cuDevicePrimaryCtxRetain(void**, int) { return 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }
int cuIpcCloseMemHandle(void*) { return 0; }
int cuStreamSynchronize(void*) { return 0; }
}
