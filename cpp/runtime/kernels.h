// The boundary between the baseline code and the kernels, which are built once per instruction set.
#pragma once

#include "runtime/stages.h"

namespace fused_xent {

struct LabelScan {
  double denominator;
  std::int64_t bad_row;  // the first one, or -1
};

struct Kernels {
  const char* name;
  LabelScan (*scan)(const StagedProblem&, double* row_weights);
  // Returns the sum of the rows' losses. Derivatives are divided by `divisor`; 0 makes them 0.
  double (*run)(const StagedProblem&, double divisor);
};

namespace portable {
extern const Kernels kernels;
}
namespace neon {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

}  // namespace fused_xent
