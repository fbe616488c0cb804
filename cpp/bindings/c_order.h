// An array in C order, with its classes on any axis, as the core's matrix.
#pragma once

#include "fused_xent/fused_xent.h"

namespace fused_xent {

// `inner` counts the elements after the class axis.
template <class Void>
void set_c_order(BasicMatrix<Void>& matrix, void* data, Type type, const Problem& problem,
                 std::int64_t inner) {
  matrix.data = data, matrix.type = type, matrix.class_stride = inner;
  const bool one_block = problem.rows == inner;
  matrix.strides[0] = one_block && inner > 1 ? 1 : problem.classes * inner;
  if (inner > 1 && !one_block) matrix.axes = 2, matrix.shape[1] = inner, matrix.strides[1] = 1;
}

}  // namespace fused_xent
