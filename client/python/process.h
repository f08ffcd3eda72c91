// What the interpreter's exit and fork() mean for calls.
#pragma once

namespace glm_offload::python {

// Call it, with the GIL, before gRPC is first used. Further calls do nothing.
void PrepareProcess();

// True in a child forked after PrepareProcess. gRPC's threads are gone there and its sockets are
// the parent's, so even destroying a client would harm the parent.
bool Forked();

// True once Python has finalized. Calls must then end: they would outlive static objects.
bool Exiting();

// The exit waits for these.
class RunningCall {
 public:
  RunningCall();
  RunningCall(const RunningCall&) = delete;
  RunningCall& operator=(const RunningCall&) = delete;
  ~RunningCall();
};

}  // namespace glm_offload::python
