// The functions of simd/math.h over arrays, for code that any CPU can run.
#pragma once

namespace fused_xent {

// Some have a second result: exp_minus_1 gives the exponential less 1, and softcap its slope.
enum class Function { exp, exp_of_unit_1, exp_minus_1, log, log1p, softcap };

// `parameter` is the unit or the cap. `n` is a multiple of kMostLanes.
template <class T>
using Apply = void (*)(Function, double parameter, const T* x, int n, T* first, T* second);
constexpr int kMostLanes = 16;

struct MathFunctions {
  Apply<float> on_floats;
  Apply<double> on_doubles;
};

namespace portable {
extern const MathFunctions math_functions;
}
namespace neon {
extern const MathFunctions math_functions;
}
namespace avx2 {
extern const MathFunctions math_functions;
}
namespace avx512 {
extern const MathFunctions math_functions;
}

}  // namespace fused_xent
