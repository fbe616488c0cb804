// Python's view of the core.
#include <pybind11/stl.h>

#include "bindings/dense_call.h"
#include "bindings/xla_call.h"

using namespace fused_xent;

namespace {

double evaluate_problem(py::handle given) {
  const StagedProblem problem = read_problem(given);
  double loss = 0;
  without_gil([&] { loss = evaluate_stages(problem); });
  return loss;
}

double evaluate_pair(py::handle given) {
  StagedProblem problem = read_rows(given);
  read_matrix(FX_FIELD(given, teacher), problem.probabilities);
  Divergence divergence{};
  read_divergence(FX_FIELD(given, loss), divergence, problem);
  double value = 0;
  without_gil([&] { value = evaluate_stages(problem); });
  return value;
}

void entropy(py::handle weights, py::handle entropies, int threads) {
  StagedProblem problem;
  read_logits(as_array(weights), problem);
  problem.is_entropy = true, problem.output = Output::softmax, problem.reduction = Reduction::none;
  problem.row_loss = data_of(entropies), problem.threads = threads;
  without_gil([&] { evaluate_stages(problem); });
}

double scan_problem(py::handle given, py::handle row_weights) {
  const StagedProblem problem = read_problem(given);
  double *const weights = static_cast<double*>(data_of(row_weights)), denominator = 0;
  without_gil([&] { denominator = scan(problem, weights); });
  return denominator;
}

void measure_problem(py::handle given, py::handle statistics) {
  StagedProblem problem = read_problem(given);
  problem.measured = static_cast<Statistics*>(data_of(statistics));
  without_gil([&] { evaluate_stages(problem); });
}

py::capsule xla_handler(std::uintptr_t thread_count, int minor_version) {
  xla::minor_version = minor_version;
  xla::thread_count = reinterpret_cast<const int*>(thread_count);
  return py::capsule(reinterpret_cast<void*>(&xla::handle));
}

void translate_bad_label(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BadLabel& bad) {
    py::set_error(py::module_::import("fused_xent._backends.protocol").attr("BadRowError"),
                  py::int_(bad.row));
  }
}

}  // namespace

PYBIND11_MODULE(_xent_core, module, py::mod_gil_not_used()) {
  py::register_local_exception_translator(translate_bad_label);
  module.def("evaluate", evaluate_problem);
  module.def("evaluate_dense", evaluate_dense);
  module.def("evaluate_divergence", evaluate_pair);
  module.def("entropy", entropy);
  module.def("scan", scan_problem);
  module.def("measure", measure_problem);
  module.def("xla_handler", xla_handler);
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", instruction_set);
  module.def("use_instruction_set", use_instruction_set);
}
