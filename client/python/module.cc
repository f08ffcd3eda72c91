// glm_offload._native: the C++ client on raw addresses. The Python half knows about tensors.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "client/cpp/client.h"
#include "client/python/gil.h"
#include "client/python/output_buffer.h"

namespace glm_offload::python {
namespace {

namespace py = pybind11;

template <typename T>
T ValueOrRaise(absl::StatusOr<T> result) {
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
  if (result.ok()) return *std::move(result);
  const py::object error =
      py::module_::import("glm_offload._errors")
          .attr("from_status")(absl::StatusCodeToString(result.status().code()),
                               py::bytes(std::string(result.status().message())));
  PyErr_SetObject(py::type::of(error).ptr(), error.ptr());
  throw py::error_already_set();
}

// gRPC allocates every read afresh, and glibc trims those blocks until it has seen a large one
// freed. Showing it one has the effect of any freed tensor, and unlike mallopt it overrides no
// setting of the program's.
void RaiseMallocThresholds() {
  void* volatile block = std::malloc(31 * kMiB);
  std::free(block);
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("VERSION") = GLM_OFFLOAD_VERSION;

  py::class_<OutputBuffer>(module, "OutputBuffer", py::buffer_protocol())
      .def(py::init([](int64_t bytes) { return ValueOrRaise(OutputBuffer::Allocate(bytes)); }))
      .def_buffer([](OutputBuffer& buffer) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(buffer.data()), buffer.size());
      });

  py::class_<Client>(module, "Client")
      .def(py::init([](std::string target, std::string token, double timeout,
                       std::string weights_fingerprint, int connections) {
        RaiseMallocThresholds();
        return std::make_unique<Client>(
            ClientOptions{.target = std::move(target),
                          .token = std::move(token),
                          .timeout = absl::Seconds(timeout),
                          .weights_fingerprint = std::move(weights_fingerprint),
                          .connections = connections});
      }))
      .def("forward", [](Client& client, int layer, int scope, std::vector<int64_t> shape,
                         int dtype, uintptr_t input, uintptr_t output, size_t bytes) {
        const DenseCall call = {.layer = layer,
                                .shape = std::move(shape),
                                .dtype = static_cast<DType>(dtype),
                                .scope = static_cast<Scope>(scope)};
        ValueOrRaise([&] {
          const GilReleased released;
          // NOLINTBEGIN(performance-no-int-to-ptr)
          return client.ForwardDense(call, {reinterpret_cast<const std::byte*>(input), bytes},
                                     {reinterpret_cast<std::byte*>(output), bytes});
          // NOLINTEND(performance-no-int-to-ptr)
        }());
      });
}

}  // namespace glm_offload::python
