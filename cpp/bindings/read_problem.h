// From the Problem of fused_xent/_problem.py, whose arguments are already checked, to the core's.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include "fused_xent/fused_xent.h"

namespace py = pybind11;

namespace fused_xent {

// Reads a named tuple's fields in order, which costs a fraction of reading them by name.
class Fields {
 public:
  explicit Fields(py::handle tuple) : tuple_(tuple) {}
  py::handle next() { return PyTuple_GET_ITEM(tuple_.ptr(), at_++); }

 private:
  py::handle tuple_;
  Py_ssize_t at_ = 0;
};

inline py::array as_array(py::handle given) { return py::reinterpret_borrow<py::array>(given); }

inline Type type_of(const py::array& array) {
  const py::dtype dtype = array.dtype();
  const auto size = dtype.itemsize();
  if (dtype.kind() == 'i') return size == 4 ? Type::int32 : Type::int64;
  if (size == 2) return dtype.char_() == 'e' ? Type::float16 : Type::bfloat16;
  return size == 4 ? Type::float32 : Type::float64;
}

inline void* data_of(py::handle given) {
  return given.is_none() ? nullptr : const_cast<void*>(as_array(given).data());
}

inline Column column_of(py::handle given) {
  return given.is_none() ? Column{} : Column{data_of(given), type_of(as_array(given))};
}

// Classes are on the last axis. Batch axes that follow each other in memory become one.
template <class Void>
void read_matrix(py::handle given, BasicMatrix<Void>& matrix) {
  if (given.is_none()) return;
  const py::array array = as_array(given);
  const auto last = array.ndim() - 1, size = array.itemsize();
  matrix.data = data_of(given);
  matrix.type = type_of(array);
  matrix.class_stride = array.shape(last) == 1 ? 1 : array.strides(last) / size;
  int axes = 0;
  for (py::ssize_t axis = 0; axis < last; ++axis) {
    const std::int64_t length = array.shape(axis), stride = array.strides(axis) / size;
    if (length <= 1) continue;
    if (axes && matrix.strides[axes - 1] == length * stride) {
      matrix.shape[axes - 1] *= length;
    } else {
      if (axes == matrix.kMaxAxes) throw py::value_error("logits has too many axes");
      matrix.shape[axes++] = length;
    }
    matrix.strides[axes - 1] = stride;
  }
  matrix.axes = std::max(axes, 1);
}

inline void read_options(Fields fields, Problem& problem) {
  const py::handle ignore_index = fields.next();
  problem.has_ignore_index = !ignore_index.is_none();
  if (problem.has_ignore_index) problem.ignore_index = ignore_index.cast<std::int64_t>();
  problem.reduction = static_cast<Reduction>(fields.next().cast<int>());
  for (double* option : {&problem.label_smoothing, &problem.normalizer, &problem.temperature,
                         &problem.softcap, &problem.z_loss, &problem.grad_scale}) {
    if (const py::handle value = fields.next(); !value.is_none()) *option = value.cast<double>();
  }
}

// Runs `work` without the GIL. At exit, Python ends a daemon thread that asks for it back, by
// unwinding. That would abort in a guard's destructor, so the thread waits for the end here.
template <class Work>
void without_gil(Work work) {
  PyThreadState* const state = PyEval_SaveThread();
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    for (;;) pause();
  }
  if (failure) std::rethrow_exception(failure);
}

// The tuple keeps the arrays alive.
inline Problem read_problem(const py::tuple& given) {
  Fields fields(given);
  Problem problem;
  const py::array logits = as_array(fields.next());
  problem.classes = logits.shape(logits.ndim() - 1);
  problem.rows = logits.size() / problem.classes;
  read_matrix(logits, problem.logits);
  problem.labels = column_of(fields.next());
  read_matrix(fields.next(), problem.probabilities);
  problem.class_weight = static_cast<const double*>(data_of(fields.next()));
  problem.row_weight = column_of(fields.next());
  read_options(Fields(fields.next()), problem);
  problem.output = static_cast<Output>(fields.next().cast<int>());
  read_matrix(fields.next(), problem.out);
  read_matrix(fields.next(), problem.hessian);
  problem.row_loss = data_of(fields.next());
  problem.logsumexp = data_of(fields.next());
  problem.entropy = data_of(fields.next());
  problem.prediction = static_cast<std::int64_t*>(data_of(fields.next()));
  return problem;
}

}  // namespace fused_xent
