// Python's view of the core.
#include <pybind11/stl.h>

#include "bindings/read_problem.h"

using namespace fused_xent;

namespace {

template <double (*call)(const Problem&)>
double call_with_problem(const py::tuple& given, int threads) {
  Problem problem = read_problem(given);
  problem.threads = threads;
  double result = 0;
  without_gil([&] { result = call(problem); });
  return result;
}

void translate_bad_label(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BadLabel& bad) {
    py::set_error(py::module_::import("fused_xent._problem").attr("BadRowError"),
                  py::int_(bad.row));
  }
}

}  // namespace

PYBIND11_MODULE(_xent_core, module) {
  py::register_local_exception_translator(translate_bad_label);
  module.def("evaluate", call_with_problem<evaluate>);
  module.def("denominator", call_with_problem<denominator>);
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", instruction_set);
  module.def("use_instruction_set", use_instruction_set);
}
