// Releasing the GIL in a way that lets the interpreter exit while daemon threads are in a call.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace glm_offload::python {

class GilReleased {
 public:
  GilReleased() : thread_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased() { Acquire(); }

  // Runs Python's signal handlers. True if one raised; its exception is then set.
  bool SignalRaised() {
    if (gettid() != getpid()) return false;  // Only the main thread has handlers.
    Acquire();
    const bool raised = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
    thread_ = PyEval_SaveThread();
    return raised;
  }

 private:
  void Acquire() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      // The interpreter is exiting, and before 3.14 it ends this thread with pthread_exit.
      // Unwinding C++ frames would abort the process, so wait for its end instead, as 3.14 does.
      for (;;) pause();
    }
  }

  PyThreadState* thread_;
};

}  // namespace glm_offload::python
