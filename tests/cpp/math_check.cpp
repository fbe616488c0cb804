// Holds each function of simd/math.h to the error that it states, on every instruction set.
// The reference needs a long double that is wider than a double. Usage: math_check [points]
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <map>
#include <random>

#include "fused_xent/fused_xent.h"
#include "math_functions.h"
#include "runtime/float_mode.h"

using namespace fused_xent;

namespace {

using Exact = long double;

template <class T>
class Sweep {
  using Limits = std::numeric_limits<T>;
  using Points = std::vector<T>;
  static constexpr T kInfinity = Limits::infinity(), kNaN = Limits::quiet_NaN();

 public:
  Sweep(Apply<T> apply, int points) : apply_(apply), points_(points) {}

  bool passes() {
    // The last two are the ends of the range in which the kernels compute in float.
    for (const double parameter : {1.0, 0.7, 3.0, 50.0, 0x1.1p-30, 0x1.fp29}) {
      check_exp(parameter);
      check_softcap(parameter);
    }
    check_logarithms();
    for (const auto& [name, ulps] : worst_)
      std::printf("  %s %s: %.2f ulp\n", sizeof(T) == 4 ? "float" : "double", name.c_str(), ulps);
    return passed_;
  }

 private:
  struct Result {
    T x, first, second;
  };

  void check_exp(double unit) {
    // It goes on beyond the last normal result.
    const double end = 1.02 * std::log(Limits::min()) * unit, period = std::log(2.0) * unit;
    Points x = {0, -T(0), Limits::lowest(), -kInfinity, kNaN};
    add_evenly(x, end, 0);
    add_by_exponent(x, -std::sqrt(Limits::min()), end);
    // The reduction changes its power of two halfway between multiples of the period.
    for (const double n : {0.5, 1.5, 2.5, 1.0 - Limits::min_exponent, 1.5 - Limits::min_exponent})
      add_around(x, -n * period);

    const auto check = [&](const char* name, Result got, double more_ulps = 0) {
      expect(name, got.x, got.first, std::exp(got.x / Exact(unit)), 3, more_ulps);
      require("exp is never above 1 below 0", got.x, got.x > 0 || !(got.first > 1));
      require("exp(0) is 1", got.x, got.x != 0 || got.first == 1);
    };
    for (const Result got : run(Function::exp, unit, x)) check("exp", got);
    for (const Result got : run(Function::exp_minus_1, unit, x)) {
      check("exp beside exp - 1", got);
      expect("exp - 1", got.x, got.second, std::expm1(got.x / Exact(unit)), 3);
    }
    x.clear();
    add_evenly(x, unit == 1 ? end : 0, 80 * unit);
    add_by_exponent(x, std::sqrt(Limits::min()), 80 * unit);
    for (const Result got : run(Function::exp, unit, x)) check("exp", got);
    if (unit != 1) return;
    x.insert(x.end(), {0, Limits::lowest(), -kInfinity, kNaN});
    add_by_exponent(x, -std::sqrt(Limits::min()), end);
    for (const Result got : run(Function::exp_of_unit_1, unit, x))
      check("exp of unit 1, less |x| / 4", got, std::fabs(got.x) / 4);
  }

  void check_softcap(double cap) {
    const double end = -0.51 * std::log(Limits::min()) * cap;
    Points x = {0, Limits::min(), Limits::max(), Limits::lowest(), kInfinity, -kInfinity, kNaN};
    add_evenly(x, -2 * cap, 2 * cap);
    add_evenly(x, -end, end);
    add_by_exponent(x, 0x1p-40 * cap, end);
    add_around(x, 0x1p-27 * cap);
    for (const Result got : run(Function::softcap, cap, x)) {
      if (std::isinf(got.x)) {
        require("an infinity passes with slope 1", got.x, got.first == got.x && got.second == 1);
        continue;
      }
      const Exact ratio = got.x / Exact(cap), decay = std::exp(-2 * std::fabs(ratio));
      expect("softcap", got.x, got.first, cap * std::tanh(ratio), 4);
      // The slope is 0 where this exponential is.
      if (decay < 2 * Limits::min()) {
        require("a slope vanishes", got.x, got.second >= 0 && got.second < 16 * Limits::min());
      } else {
        expect("its slope", got.x, got.second, 4 * decay / ((1 + decay) * (1 + decay)), 6);
      }
    }
  }

  void check_logarithms() {
    Points x = {Limits::min(), Limits::max()};
    add_by_exponent(x, Limits::min(), Limits::max() / 2);
    add_evenly(x, 0.25, 4);
    for (const double seam : {std::sqrt(0.5), 1.0, std::sqrt(2.0)}) add_around(x, seam);
    for (const Result got : run(Function::log, 1, x))
      expect("log", got.x, got.first, std::log(Exact(got.x)), 4);
    for (const Result got : run(Function::log, 1, {0, -1, kInfinity, kNaN}))
      require("log is finite", got.x, std::isfinite(got.first));

    x = {0, std::nextafter(T(-1), T(0)), Limits::max(), kNaN};
    add_by_exponent(x, Limits::min(), Limits::max() / 2);
    add_by_exponent(x, -Limits::min(), -0.999);
    add_evenly(x, -0.999, 3);
    for (const double seam : {-0.293, std::sqrt(0.5) - 1, std::sqrt(2.0) - 1, 0.4143})
      add_around(x, seam);
    for (const Result got : run(Function::log1p, 1, x))
      expect("log1p", got.x, got.first, std::log1p(Exact(got.x)), 4);
  }

  double uniform(double from, double to) { return from + (to - from) * (random_() * 0x1p-64); }

  void add_evenly(Points& x, double from, double to) {
    for (int i = 0; i < points_; ++i) x.push_back(static_cast<T>(uniform(from, to)));
  }

  void add_by_exponent(Points& x, double from, double to) {
    const double first = std::log2(std::fabs(from)), last = std::log2(std::fabs(to));
    for (int i = 0; i < points_; ++i)
      x.push_back(static_cast<T>(std::copysign(std::exp2(uniform(first, last)), from)));
  }

  static void add_around(Points& x, double middle) {
    T below = static_cast<T>(middle), above = below;
    for (int i = 0; i < 8; ++i, below = std::nextafter(below, -kInfinity))
      x.insert(x.end(), {below, above = std::nextafter(above, kInfinity)});
  }

  std::vector<Result> run(Function function, double parameter, Points x) {
    parameter_ = parameter;
    x.resize((x.size() / kMostLanes + 1) * kMostLanes, x.back());
    Points first(x.size()), second(x.size());
    {
      const FloatMode as_in_the_kernels;
      apply_(function, parameter, x.data(), static_cast<int>(x.size()), first.data(),
             second.data());
    }
    std::vector<Result> results;
    for (std::size_t i = 0; i < x.size(); ++i) results.push_back({x[i], first[i], second[i]});
    return results;
  }

  void expect(const char* name, T x, T got, Exact want, double ulps, double more_ulps = 0) {
    if (std::isnan(want)) return require(name, x, std::isnan(got));
    // A result that is subnormal, or could round to that, may be 0.
    const Exact size = std::fabs(want), least = Limits::min();
    if (got == 0 && size < least * (1 + (ulps + more_ulps) * Limits::epsilon())) return;
    require("a result far below the normal numbers is 0", x, size >= least / 2);
    const Exact ulp = std::scalbn(Exact(Limits::epsilon()), std::ilogb(std::max(size, least)));
    const double error = static_cast<double>(std::fabs(got - want) / ulp) - more_ulps;
    worst_[name] = std::max(worst_[name], error);
    require(name, x, error <= ulps);
  }

  void require(const char* rule, T x, bool holds) {
    if (holds) return;
    if (failures_[rule]++ == 0)
      std::printf("FAILED: %s, at %.17g with the parameter %.17g\n", rule, double(x), parameter_);
    passed_ = false;
  }

  const Apply<T> apply_;
  const int points_;
  std::mt19937_64 random_;
  double parameter_ = 1;
  std::map<std::string, double> worst_;
  std::map<std::string, int> failures_;
  bool passed_ = true;
};

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, const MathFunctions*> built = {
      {"portable", &portable::math_functions},
#if defined(__x86_64__)
      {"avx2", &avx2::math_functions},
      {"avx512", &avx512::math_functions},
#elif defined(__aarch64__)
      {"neon", &neon::math_functions},
#endif
  };
  const int points = argc > 1 ? std::atoi(argv[1]) : 20000;
  bool passed = true;
  for (const std::string& name : instruction_sets()) {
    std::printf("%s\n", name.c_str());
    passed &= Sweep<float>(built.at(name)->on_floats, points).passes();
    if (std::numeric_limits<Exact>::digits < 64) {
      std::printf("  double: not checked, because long double is no wider here\n");
      continue;
    }
    passed &= Sweep<double>(built.at(name)->on_doubles, points).passes();
  }
  std::printf("math: %s\n", passed ? "passed" : "failed");
  return !passed;
}
