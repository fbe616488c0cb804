// The whole call for operands that need no conversion, because on a small batch Python's checks
// take several times as long as the kernel. It refuses nothing: what it does not take goes through
// those checks, which word the errors.
#pragma once

#include "bindings/c_order.h"
#include "bindings/read_problem.h"
#include "runtime/float_mode.h"

namespace fused_xent {

// A NumPy array or a torch tensor in C order. An absent operand has no data.
struct Dense {
  char* data = nullptr;
  Type type = Type::float32;
  std::int64_t size = 1, bytes = 0;
  std::vector<py::ssize_t> shape;

  bool is_float() const { return type <= Type::float64; }
  bool is_float32_or_64() const { return type == Type::float32 || type == Type::float64; }
  bool overlaps(const Dense& other) const {
    return data < other.data + other.bytes && other.data < data + bytes;
  }
};

inline py::object call_method(py::handle object, py::handle name) {
  PyObject* const result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// `types` maps the dtypes of NumPy and torch to the numbers of Type.
inline bool read_dense(py::handle given, py::handle logits, py::handle types, Dense& dense) {
  if (given.is_none()) return true;
  const bool is_array = py::isinstance<py::array>(logits);
  if (is_array && Py_TYPE(given.ptr()) != Py_TYPE(logits.ptr())) return false;
  const py::handle type = PyDict_GetItem(types.ptr(), FX_FIELD(given, dtype).ptr());
  if (!type) return false;
  dense.type = static_cast<Type>(type.cast<int>());
  const int item = dense.type <= Type::bfloat16                               ? 2
                   : dense.type == Type::float32 || dense.type == Type::int32 ? 4
                                                                              : 8;
  if (is_array) {
    const py::array array = as_array(given);
    if (!(array.flags() & py::array::c_style)) return false;
    dense.data = static_cast<char*>(data_of(given));
    dense.shape.assign(array.shape(), array.shape() + array.ndim());
  } else {
    if (!FX_FIELD(given, is_cpu).cast<bool>() || call_method(given, FX_NAME(is_neg)).cast<bool>() ||
        !call_method(given, FX_NAME(is_contiguous)).cast<bool>()) {
      return false;
    }
    const auto address = call_method(given, FX_NAME(data_ptr)).cast<std::uintptr_t>();
    // The storage may have been freed.
    if (address == call_method(given, FX_NAME(storage_offset)).cast<std::uintptr_t>() * item)
      return false;
    dense.data = reinterpret_cast<char*>(address);
    const py::tuple shape = FX_FIELD(given, shape);
    dense.shape.reserve(shape.size());
    for (const py::handle length : shape) dense.shape.push_back(length.cast<py::ssize_t>());
  }
  for (const py::ssize_t length : dense.shape) dense.size *= length;
  dense.bytes = dense.size * item;
  return dense.size > 0 && reinterpret_cast<std::uintptr_t>(dense.data) % item == 0;
}

// Returns the loss as an array, or None with nothing written.
inline py::object evaluate_dense(py::handle types, py::handle logits, py::handle targets,
                                 py::handle weight, py::handle sample_weight, py::handle loss,
                                 py::handle class_axis, py::handle reduction, py::handle out,
                                 double grad_scale, int threads) {
  Dense x, y, by_class, by_row, grad;
  if (!read_dense(logits, logits, types, x) || !read_dense(targets, logits, types, y) ||
      !read_dense(weight, logits, types, by_class) ||
      !read_dense(sample_weight, logits, types, by_row) || !x.is_float() || !y.data ||
      !PyLong_CheckExact(class_axis.ptr())) {
    return py::none();
  }
  const auto axes = static_cast<py::ssize_t>(x.shape.size());
  py::ssize_t axis = PyNumber_AsSsize_t(class_axis.ptr(), nullptr);
  if (axis < 0) axis += axes;
  if (axis < 0 || axis >= axes || x.shape[axis] == 1) return py::none();
  std::vector<py::ssize_t> batch_shape = x.shape;
  batch_shape.erase(batch_shape.begin() + axis);

  StagedProblem problem;
  problem.classes = x.shape[axis], problem.rows = x.size / problem.classes;
  std::int64_t inner = 1;
  for (py::ssize_t after = axis + 1; after < axes; ++after) inner *= x.shape[after];
  set_c_order(problem.logits, x.data, x.type, problem, inner);
  if (y.shape == batch_shape && y.type > Type::bfloat16) {
    problem.labels = {y.data, y.type};
  } else if (y.shape == x.shape && y.is_float()) {
    set_c_order(problem.probabilities, y.data, y.type, problem, inner);
  } else {
    return py::none();
  }
  if (by_row.data && (by_row.shape != batch_shape || !by_row.is_float32_or_64())) return py::none();
  problem.row_weight = {by_row.data, by_row.type};
  std::vector<double> widened;
  if (by_class.data) {
    if (by_class.shape.size() != 1 || by_class.size != problem.classes ||
        !by_class.is_float32_or_64())
      return py::none();
    const FloatMode keeps_subnormals;
    const auto* narrow = reinterpret_cast<const float*>(by_class.data);
    if (by_class.type == Type::float32) widened.assign(narrow, narrow + by_class.size);
    problem.class_weight =
        widened.empty() ? reinterpret_cast<const double*>(by_class.data) : widened.data();
  }
  if (py::isinstance<py::array>(logits) && !out.is_none()) {
    if (!read_dense(out, logits, types, grad) || !as_array(out).writeable() ||
        grad.shape != x.shape || grad.type != x.type || (grad.data != x.data && grad.overlaps(x)) ||
        grad.overlaps(y) || grad.overlaps(by_class) || grad.overlaps(by_row)) {
      return py::none();
    }
  } else if (!out.is_none()) {
    // The torch adapter makes its own `out`, in the logits' shape, type and order.
    grad.data = reinterpret_cast<char*>(call_method(out, FX_NAME(data_ptr)).cast<std::uintptr_t>());
  }
  set_c_order(problem.out, grad.data, x.type, problem, inner);

  int overflow = 0;
  const py::object ignore_index = FX_FIELD(loss, ignore_index);
  if (!ignore_index.is_none())
    problem.ignore_index = PyLong_AsLongLongAndOverflow(ignore_index.ptr(), &overflow);
  problem.has_ignore_index = !ignore_index.is_none() && !overflow;
  Divergence divergence{};
  if (!py::hasattr(loss, FX_NAME(beta))) {
    read_loss(loss, problem);
  } else if (problem.probabilities.data) {
    read_divergence(loss, divergence, problem);
  } else {
    return py::none();
  }
  read_number(FX_FIELD(reduction, divisor), problem.normalizer);
  problem.grad_scale = grad_scale, problem.threads = threads;
  const bool per_row = FX_FIELD(reduction, per_row).cast<bool>(),
             is_double = x.type == Type::float64;
  if (!per_row) batch_shape.clear();
  py::array result(is_double ? py::dtype::of<double>() : py::dtype::of<float>(),
                   std::move(batch_shape));
  void* const losses = result.mutable_data();
  if (per_row) problem.reduction = Reduction::none, problem.row_loss = losses;
  try {
    without_gil([&] {
      const double value = evaluate_stages(problem);
      if (!per_row && is_double) *static_cast<double*>(losses) = value;
      if (!per_row && !is_double) *static_cast<float*>(losses) = static_cast<float>(value);
    });
  } catch (const std::logic_error&) {
    return py::none();
  }
  return std::move(result);
}

}  // namespace fused_xent
