#if defined(FUSED_XENT_X86)
#include <cpuid.h>
#endif

#include <atomic>
#include <limits>

#include "runtime/float_mode.h"
#include "runtime/kernels.h"

namespace fused_xent {
namespace {

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> found;
#if defined(FUSED_XENT_X86)
  // `__builtin_cpu_supports` needs a runtime library that Clang does not link on Windows.
  unsigned unused, basic = 0, extended = 0, saved_registers = 0;
  __get_cpuid(1, &unused, &unused, &basic, &unused);
  __get_cpuid_count(7, 0, &unused, &extended, &unused, &unused);
  if (basic & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(saved_registers), "=d"(unused) : "c"(0));
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  const bool has_avx2 =
      has(saved_registers, 0x6) && has(basic, bit_FMA | bit_F16C) && has(extended, bit_AVX2);
  if (has_avx2 && has(saved_registers, 0xe0) &&
      has(extended, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
    found.push_back(&avx512::kernels);
  }
  if (has_avx2) found.push_back(&avx2::kernels);
#elif defined(FUSED_XENT_ARM)
  found.push_back(&neon::kernels);
#endif
  found.push_back(&portable::kernels);
  return found;
}

std::atomic<const Kernels*> selected{nullptr};

const Kernels& active() {
  if (!selected) selected = runnable().front();
  return *selected;
}

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

bool is_scale(double x) { return x >= 1e-300 && x <= 1e300; }

// For callers from C++. Python has checked all of this, and more, in its own words.
void check(const Problem& problem) {
  const int targets = !!problem.labels.data + !!problem.probabilities.data;
  require(problem.rows >= 0 && problem.classes > 0, "rows must be >= 0, and classes > 0");
  require(problem.label_smoothing >= 0 && problem.label_smoothing <= 1,
          "label_smoothing must be from 0 to 1");
  require(is_scale(problem.temperature), "temperature must be from 1e-300 to 1e300");
  require(problem.softcap == 0 || is_scale(problem.softcap),
          "softcap must be 0, or from 1e-300 to 1e300");
  require(problem.z_loss >= 0, "z_loss must be >= 0");
  require(problem.focal_gamma >= 0, "focal_gamma must be >= 0");
  if (problem.rows == 0) return;
  require(problem.focal_gamma == 0 || (problem.labels.data && problem.label_smoothing == 0),
          "focal_gamma needs labels, and no label_smoothing");
  require(problem.logits.data, "logits must be given");
  if (problem.output == Output::gradient) {
    require(targets == 1, "either labels or probabilities must be given");
    require(!problem.hessian.data || (problem.out.data && !problem.softcap),
            "hessian needs out, and no softcap");
  } else {
    require(!targets && !problem.hessian.data && problem.temperature == 1 && !problem.softcap &&
                !problem.label_smoothing,
            "softmax and log_softmax take no targets, hessian or options");
  }
}

double checked_scan(const StagedProblem& problem, double* row_weights) {
  check(problem);
  const LabelScan found = active().scan(problem, row_weights);
  if (found.bad_row >= 0) throw BadLabel(found.bad_row);
  return found.denominator;
}

}  // namespace

double evaluate_stages(const StagedProblem& problem) {
  const FloatMode mode;
  double divisor = checked_scan(problem, nullptr);
  if (problem.normalizer >= 0) divisor = problem.normalizer;
  if (problem.reduction != Reduction::mean) divisor = 1;
  const double total = active().run(problem, divisor);
  // Volatile keeps the arithmetic ahead of the change back to the caller's mode.
  volatile double loss = divisor == 0 ? std::numeric_limits<double>::quiet_NaN() : total / divisor;
  if (problem.logits.type != Type::float64) loss = static_cast<float>(loss);
  return loss;
}

double scan(const StagedProblem& problem, double* row_weights) {
  const FloatMode mode;
  return checked_scan(problem, row_weights);
}

double evaluate(const Problem& problem) { return evaluate_stages({problem}); }

double evaluate_divergence(const DivergenceProblem& given) {
  require(given.beta >= 0 && given.beta <= 1, "beta must be from 0 to 1");
  require(given.teacher_softcap == 0 || is_scale(given.teacher_softcap),
          "teacher_softcap must be 0, or from 1e-300 to 1e300");
  require(given.teacher.data || given.rows == 0, "teacher must be given");
  const Divergence divergence{given.beta, 1 - given.beta, given.teacher_softcap};
  StagedProblem problem;
  problem.divergence = &divergence;
  problem.rows = given.rows, problem.classes = given.classes, problem.threads = given.threads;
  problem.logits = given.logits, problem.probabilities = given.teacher;
  problem.row_weight = given.row_weight;
  problem.temperature = given.temperature, problem.softcap = given.softcap;
  problem.reduction = given.reduction, problem.normalizer = given.normalizer;
  problem.grad_scale = given.grad_scale, problem.out = given.out, problem.row_loss = given.row_loss;
  return evaluate_stages(problem);
}

double denominator(const Problem& problem) { return scan({problem}, nullptr); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : runnable()) names.emplace_back(kernels->name);
  return names;
}

std::string instruction_set() { return active().name; }

void use_instruction_set(const std::string& name) {
  std::string offered;
  for (const Kernels* kernels : runnable()) {
    if (name == kernels->name) {
      selected = kernels;
      return;
    }
    offered += (offered.empty() ? "" : ", ") + std::string(kernels->name);
  }
  throw std::invalid_argument("instruction set '" + name + "' is not one that this CPU runs (" +
                              offered + ")");
}

}  // namespace fused_xent
