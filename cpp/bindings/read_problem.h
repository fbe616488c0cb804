// From the Problem of _backends/protocol.py, whose arguments are already checked, to the core's.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "runtime/stages.h"

namespace py = pybind11;

namespace fused_xent {

// A name that is interned once makes a look-up several times as fast.
#define FX_NAME(name)                                            \
  [] {                                                           \
    static std::atomic<PyObject*> interned{nullptr};             \
    if (!interned) interned = PyUnicode_InternFromString(#name); \
    return py::handle(interned.load());                          \
  }()
#define FX_FIELD(owner, name) py::getattr(owner, FX_NAME(name))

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

// Leaves `to` as it is for None.
template <class T>
bool read_number(py::handle given, T& to) {
  if (!given.is_none()) to = given.cast<T>();
  return !given.is_none();
}

inline void read_loss(py::handle loss, Problem& problem) {
  read_number(FX_FIELD(loss, label_smoothing), problem.label_smoothing);
  read_number(FX_FIELD(loss, temperature), problem.temperature);
  read_number(FX_FIELD(loss, softcap), problem.softcap);
  read_number(FX_FIELD(loss, z_loss), problem.z_loss);
  read_number(FX_FIELD(loss, focal_gamma), problem.focal_gamma);
}

// The problem points to `divergence` afterwards.
inline void read_divergence(py::handle loss, Divergence& divergence, StagedProblem& problem) {
  const py::tuple shares = FX_FIELD(loss, shares);
  divergence.teacher_share = shares[0].cast<double>();
  divergence.student_share = shares[1].cast<double>();
  read_number(FX_FIELD(loss, teacher_softcap), divergence.teacher_softcap);
  read_number(FX_FIELD(loss, softcap), problem.softcap);
  read_number(FX_FIELD(loss, temperature), problem.temperature);
  problem.divergence = &divergence;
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
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  }
  if (failure) std::rethrow_exception(failure);
}

inline void read_logits(const py::array& logits, Problem& problem) {
  problem.classes = logits.shape(logits.ndim() - 1);
  problem.rows = logits.size() / problem.classes;
  read_matrix(logits, problem.logits);
}

// The fields that every kind of problem has. `given` keeps the arrays alive.
inline StagedProblem read_rows(py::handle given) {
  StagedProblem problem;
  read_logits(as_array(FX_FIELD(given, logits)), problem);
  problem.row_weight = column_of(FX_FIELD(given, sample_weight));
  read_number(FX_FIELD(given, divisor), problem.normalizer);
  read_number(FX_FIELD(given, grad_scale), problem.grad_scale);
  read_number(FX_FIELD(given, threads), problem.threads);
  read_matrix(FX_FIELD(given, out), problem.out);
  problem.row_loss = data_of(FX_FIELD(given, row_loss));
  if (problem.row_loss) problem.reduction = Reduction::none;
  return problem;
}

inline StagedProblem read_problem(py::handle given) {
  StagedProblem problem = read_rows(given);
  problem.labels = column_of(FX_FIELD(given, labels));
  problem.has_ignore_index = read_number(FX_FIELD(given, ignore_index), problem.ignore_index);
  read_matrix(FX_FIELD(given, probabilities), problem.probabilities);
  problem.class_weight = static_cast<const double*>(data_of(FX_FIELD(given, weight)));
  if (const py::object shard = FX_FIELD(given, shard); !shard.is_none()) {
    read_number(FX_FIELD(shard, first_class), problem.first_class);
    problem.other_classes = FX_FIELD(shard, all_classes).cast<std::int64_t>() - problem.classes;
  }
  problem.statistics = static_cast<const Statistics*>(data_of(FX_FIELD(given, statistics)));

  read_loss(FX_FIELD(given, loss), problem);

  if (const py::object form = FX_FIELD(given, softmax_form); !form.is_none())
    problem.output = form.cast<std::string>() == "softmax" ? Output::softmax : Output::log_softmax;
  read_matrix(FX_FIELD(given, hessian), problem.hessian);
  problem.logsumexp = data_of(FX_FIELD(given, logsumexp));
  problem.entropy = data_of(FX_FIELD(given, entropy));
  problem.prediction = static_cast<std::int64_t*>(data_of(FX_FIELD(given, prediction)));
  return problem;
}

}  // namespace fused_xent
