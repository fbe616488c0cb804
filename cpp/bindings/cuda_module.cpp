// Python's view of the CUDA backend. The problem's arrays describe device memory.
#include "bindings/read_problem.h"
#include "cuda/evaluate.h"

namespace {

void enqueue(py::handle given, int device, std::uintptr_t stream, py::handle workspace,
             py::handle loss, py::handle normalizer, py::handle grad_scale) {
  using namespace fused_xent;
  const Problem problem = read_problem(given);
  const cuda::Launch launch{device,
                            reinterpret_cast<void*>(stream),
                            static_cast<double*>(data_of(workspace)),
                            data_of(loss),
                            static_cast<const double*>(data_of(normalizer)),
                            static_cast<const double*>(data_of(grad_scale))};
  without_gil([&] { cuda::evaluate(problem, launch); });
}

}  // namespace

PYBIND11_MODULE(_xent_cuda, module) {
  module.def("enqueue", enqueue);
  module.attr("PARTIAL_SUMS") = fused_xent::cuda::kPartialSums;
}
