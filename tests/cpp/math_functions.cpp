// Built once per instruction set, with the flags of the kernels.
#include "math_functions.h"

#include "simd/math.h"

namespace fused_xent::FUSED_XENT_TARGET {
namespace {

template <class T>
void apply(Function function, double parameter, const T* x, int n, T* first, T* second) {
  const Exp<T> exp(parameter);
  const Softcap<T> softcap(parameter);
  const auto evaluate = [&](Vec<T> v, Vec<T>& other) {
    switch (function) {
      case Function::exp:
        return exp(v);
      case Function::exp_of_unit_1:
        return exp.template operator()<true>(v);
      case Function::exp_minus_1:
        return exp(v, other);
      case Function::log:
        return Logarithm<T, 1>(v).value();
      case Function::log1p:
        return log1p(v);
      default:
        return softcap(v, other);
    }
  };
  for (int i = 0; i < n; i += Vec<T>::kLanes) {
    Vec<T> other = 0;
    evaluate(Vec<T>::load(x + i), other).store(first + i);
    other.store(second + i);
  }
}

}  // namespace

const MathFunctions math_functions{apply<float>, apply<double>};

}  // namespace fused_xent::FUSED_XENT_TARGET
