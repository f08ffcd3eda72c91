// glm_offload._native: the C++ client on raw addresses. The Python half knows about tensors.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "client/cpp/client.h"
#include "client/python/async_call.h"
#include "client/python/gil.h"
#include "client/python/message_dict.h"
#include "client/python/output_buffer.h"
#include "client/python/process.h"

namespace glm_offload::python {
namespace {

namespace py = pybind11;
using namespace py::literals;  // NOLINT(google-build-using-namespace)

template <typename T>
T ValueOrRaise(absl::StatusOr<T> result) {
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();  // From a signal handler.
  if (result.ok()) return *std::move(result);
  const absl::Status& status = result.status();
  const py::object error = py::module_::import("glm_offload._errors")
                               .attr("from_status")(absl::StatusCodeToString(status.code()),
                                                    py::bytes(std::string(status.message())));
  PyErr_SetObject(py::type::of(error).ptr(), error.ptr());
  throw py::error_already_set();
}

// Never destroyed, since a daemon thread may wait on it until the process ends.
FinishedCalls& Finished() {
  static auto& calls = *new FinishedCalls;
  return calls;
}

// Reads the attributes of a Python object.
class Fields {
 public:
  explicit Fields(py::handle object) : object_(object) {}

  template <typename T = std::string>
  T Get(const char* name) const {
    return object_.attr(name).cast<T>();
  }

 private:
  py::handle object_;
};

ClientOptions ToOptions(py::handle object) {
  const Fields fields(object);
  ClientOptions options;
  options.targets = fields.Get<std::vector<std::string>>("target");
  options.token = fields.Get("token");
  options.token_file = fields.Get("token_file");
  options.timeout = absl::Seconds(fields.Get<double>("timeout"));
  options.weights_fingerprint = fields.Get("weights_fingerprint");
  options.connections = fields.Get<int>("connections");
  options.shared_memory = fields.Get<bool>("shared_memory");
  if (const py::object given = object.attr("tls"); !given.is_none()) {
    const Fields tls(given);
    options.tls = {.ca_file = tls.Get("ca_file"),
                   .cert_file = tls.Get("cert_file"),
                   .key_file = tls.Get("key_file"),
                   .server_name = tls.Get("server_name")};
  }
  for (const py::handle given : object.attr("routes")) {
    const Fields route(given);
    options.routes.push_back({.layers = route.Get<std::vector<int>>("layers"),
                              .target = route.Get("target"),
                              .weights_fingerprint = route.Get("weights_fingerprint")});
  }
  return options;
}

py::dict ToDict(const CallStats& stats) {
  return py::dict("queue_seconds"_a = absl::ToDoubleSeconds(stats.queue_time),
                  "compute_seconds"_a = absl::ToDoubleSeconds(stats.compute_time),
                  "batch_tokens"_a = stats.batch_tokens, "shared_memory"_a = stats.shared_memory,
                  "direct"_a = stats.direct);
}

struct Request {
  Request(int layer, int scope, std::optional<double> timeout, std::string request_id,
          std::vector<int64_t> shape, int dtype, uintptr_t input_address, uintptr_t output_address,
          size_t bytes, std::string traceparent)
      // NOLINTBEGIN(performance-no-int-to-ptr)
      : input(reinterpret_cast<const std::byte*>(input_address), bytes),
        output(reinterpret_cast<std::byte*>(output_address), bytes) {
    // NOLINTEND(performance-no-int-to-ptr)
    call.layer = layer;
    call.scope = static_cast<Scope>(scope);
    if (timeout.has_value()) call.timeout = absl::Seconds(*timeout);
    call.request_id = std::move(request_id);
    call.traceparent = std::move(traceparent);
    call.shape = std::move(shape);
    call.dtype = static_cast<DType>(dtype);
  }

  DenseCall call;
  absl::Span<const std::byte> input;
  absl::Span<std::byte> output;
};

struct SharedBytes {
  std::shared_ptr<std::byte> memory;
  int64_t size = 0;
};

// A client that touches gRPC only when it is first used, so one made before a fork works after it.
// Its methods are entered with the GIL held.
class Session {
 public:
  explicit Session(py::handle options) : options_(ToOptions(options)) {}

  py::dict GetModelInfo(std::optional<int> layer) {
    return MessageToDict(Block([&](Client& client, std::function<bool()> cancelled) {
      return client.GetModelInfo(layer, std::move(cancelled));
    }));
  }

  py::dict GetWeightSample(int layer) {
    return MessageToDict(Block([&](Client& client, std::function<bool()> cancelled) {
      return client.GetWeightSample(layer, std::move(cancelled));
    }));
  }

  void WaitReady(double timeout, const std::vector<int>& layers) {
    Block([&](Client& client, std::function<bool()> cancelled) {
      const absl::Status ready =
          client.WaitReady(absl::Seconds(timeout), layers, std::move(cancelled));
      return ready.ok() ? absl::StatusOr<bool>(true) : ready;
    });
  }

  SharedBytes AllocateSharedBuffer(int64_t bytes) {
    return {ValueOrRaise(Use()->AllocateSharedBuffer(bytes)), bytes};
  }

  // Empty before the first call.
  std::vector<std::string> PinnedFingerprints() {
    // After a fork, a thread that is gone may hold the client's locks.
    if (client_ != nullptr && !Forked()) pins_ = client_->PinnedFingerprints();
    return pins_;
  }

  void Forward(Request& request) {
    Block([&](Client& client, std::function<bool()> cancelled) {
      request.call.cancelled = std::move(cancelled);
      return client.ForwardDense(request.call, request.input, request.output);
    });
  }

  // `future` owns this session, `call` and the buffers, and is kept until NextFinished returns it.
  void Start(Request& request, AsyncCall& call, const py::object& future);

  // Running calls end with CANCELLED.
  void Close() {
    PinnedFingerprints();
    closed_ = true;
    std::shared_ptr<Client> client = std::move(client_);
    const GilReleased released;
    client.reset();
  }

 private:
  std::shared_ptr<Client> Use() {
    if (closed_) throw py::value_error("the client is closed");
    if (Forked()) {
      throw std::runtime_error(
          "this process was forked after glm_offload had connected, which gRPC does not survive: "
          "use the 'spawn' or 'forkserver' start method, or make the first call after the fork");
    }
    if (client_ == nullptr) {
      PrepareProcess();
      client_.reset(new Client(options_), [](Client* client) {
        if (!Forked()) delete client;
      });
    }
    return client_;
  }

  bool Ending() const { return closed_ || Exiting(); }

  template <typename Call>
  auto Block(Call call) ->
      typename std::invoke_result_t<Call, Client&, std::function<bool()>>::value_type {
    const std::shared_ptr<Client> client = Use();
    return ValueOrRaise([&] {
      GilReleased released;
      const RunningCall running;
      return call(*client, [&] { return Ending() || released.SignalRaised(); });
    }());
  }

  const ClientOptions options_;
  std::vector<std::string> pins_;  // For copies that are made after Close.
  std::atomic<bool> closed_ = false;
  std::shared_ptr<Client>
      client_;  // Last, since its destructor waits for calls that read the rest.
};

void Session::Start(Request& request, AsyncCall& call, const py::object& future) {
  const std::shared_ptr<Client> client = Use();
  if (Finished().closed())
    throw std::runtime_error("cannot start a call: the interpreter is exiting");
  request.call.cancelled = [this, &call] {
    return call.cancelled || Ending() || Finished().closed();
  };
  Finished().Expect();
  client->ForwardDenseAsync(
      std::move(request.call), request.input, request.output,
      [&call, future = future.inc_ref().ptr()](absl::StatusOr<CallStats> result) {
        call.result = std::move(result);
        Finished().Push(future);
      });
}

py::object NextFinished() {
  PyObject* future = [] {
    const GilReleased released;
    return Finished().Pop();
  }();
  return future == nullptr ? py::none() : py::reinterpret_steal<py::object>(future);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("VERSION") = GLM_OFFLOAD_VERSION;

  py::class_<OutputBuffer>(module, "OutputBuffer", py::buffer_protocol())
      .def(py::init([](int64_t bytes) { return ValueOrRaise(OutputBuffer::Allocate(bytes)); }))
      .def_buffer([](OutputBuffer& buffer) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(buffer.data()), buffer.size());
      });

  py::class_<SharedBytes>(module, "SharedBytes", py::buffer_protocol())
      .def_buffer([](SharedBytes& bytes) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(bytes.memory.get()), bytes.size);
      });

  py::class_<Request>(module, "Request")
      .def(py::init<int, int, std::optional<double>, std::string, std::vector<int64_t>, int,
                    uintptr_t, uintptr_t, size_t, std::string>());

  py::class_<AsyncCall>(module, "AsyncCall")
      .def(py::init())
      .def("cancel", [](AsyncCall& call) { call.cancelled = true; })
      .def("result", [](const AsyncCall& call) { return ToDict(ValueOrRaise(call.result)); });

  py::class_<Session>(module, "Session")
      .def(py::init<py::handle>())
      .def("model_info", &Session::GetModelInfo)
      .def("weight_sample", &Session::GetWeightSample)
      .def("wait_ready", &Session::WaitReady)
      .def("pinned_fingerprints", &Session::PinnedFingerprints)
      .def("allocate_shared", &Session::AllocateSharedBuffer)
      .def("forward", &Session::Forward)
      .def("start", &Session::Start)
      .def("close", &Session::Close);

  module.def("next_finished", NextFinished);
  module.def("end_async_calls", [] {
    if (!Forked()) Finished().Close();
  });
}

}  // namespace glm_offload::python
