// Tells ThreadSanitizer of the order that gRPC keeps, which it cannot see in a library built
// without it. These definitions take the libraries' place, and pass each call on.
#include <dlfcn.h>
#include <grpc/grpc.h>

#include "absl/synchronization/mutex.h"

// As in <sanitizer/tsan_interface.h>, which not every compiler installs.
extern "C" void __tsan_acquire(void* address);
extern "C" void __tsan_release(void* address);

namespace {

// The library's own definition of the function that calls this.
template <typename Function>
[[gnu::noinline]] Function* Original() {
  Dl_info caller;
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

// gRPC also passes work between its threads through lock-free queues and reference counts, so all
// its locks and operations count as one.
char all_of_grpc;

}  // namespace

void absl::Mutex::Lock() {
  static auto* const original = Original<void(Mutex*)>();
  original(this);
  __tsan_acquire(&all_of_grpc);
}

void absl::Mutex::Unlock() {
  static auto* const original = Original<void(Mutex*)>();
  __tsan_release(&all_of_grpc);
  original(this);
}

void absl::CondVar::Wait(Mutex* mutex) {
  static auto* const original = Original<void(CondVar*, Mutex*)>();
  __tsan_release(&all_of_grpc);
  original(this, mutex);
  __tsan_acquire(&all_of_grpc);
}

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t count, void* tag,
                                      void* reserved) {
  static auto* const original = Original<decltype(grpc_call_start_batch)>();
  __tsan_release(&all_of_grpc);
  return original(call, ops, count, tag, reserved);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* queue, gpr_timespec deadline,
                                      void* reserved) {
  static auto* const original = Original<decltype(grpc_completion_queue_next)>();
  __tsan_acquire(&all_of_grpc);
  const grpc_event event = original(queue, deadline, reserved);
  __tsan_acquire(&all_of_grpc);
  return event;
}
