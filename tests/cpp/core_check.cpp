// Random problems on every instruction set, against the formulas in plain doubles. It needs no
// Python, so it runs under emulators and sanitizers. Usage: core_check [problems [instruction set]]
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "guarded_matrix.h"

using namespace fused_xent;

namespace {

// A sum that keeps what its roundings lose. On Windows and macOS, long double may have no more
// digits.
class Sum {
 public:
  void operator+=(double x) {
    const double sum = high_ + x, taken = sum - high_;
    low_ += (high_ - (sum - taken)) + (x - taken);
    high_ = sum;
  }
  operator double() const { return std::isfinite(high_) ? high_ + low_ : high_; }

 private:
  double high_ = 0, low_ = 0;
};

struct RowTruth {
  double loss = 0, logsumexp = 0, entropy = 0;
  std::int64_t prediction = -1;
  std::vector<double> gradient, hessian, log_p;
};

// `q` is the row's target distribution, and `scale` multiplies its derivatives.
RowTruth evaluate_row(const Problem& problem, const std::vector<double>& x,
                      const std::vector<double>& q, double scale) {
  const long n = problem.classes;
  const double cap = problem.softcap, temperature = problem.temperature,
               eps = problem.label_smoothing;
  RowTruth truth;
  std::vector<double> z(n), a(n);
  for (long c = 0; c < n; ++c) {
    z[c] = cap && std::isfinite(x[c]) ? cap * std::tanh(x[c] / cap) : x[c];
    a[c] = (problem.class_weight ? problem.class_weight[c] : 1) * ((1 - eps) * q[c] + eps / n);
  }
  const auto is_less = [](double a, double b) { return a < b || std::isnan(b); };
  truth.prediction = std::max_element(x.begin(), x.end(), is_less) - x.begin();
  const double top = z[truth.prediction];
  Sum rest, all_mass, loss, entropy;
  rest += top - top;
  for (long c = 0; c < n; ++c) {
    rest += c == truth.prediction ? 0 : std::exp((z[c] - top) / temperature);
    all_mass += a[c];
  }
  double mass = all_mass;
  const double log_total = std::log1p(rest);
  truth.logsumexp = top / temperature + log_total;
  if (const double gamma = problem.focal_gamma) {
    const long label = std::max_element(q.begin(), q.end()) - q.begin();
    const double gap = (top - z[label]) / temperature, e = std::exp(-gap);
    const double odds = e / std::fmax(rest - std::expm1(-gap), 1e-300);
    const double focal = std::pow(1 + odds, -gamma);
    loss += a[label] * focal * (gap + log_total);
    mass = a[label] *= focal * (1 + (odds == 0 ? 0 : gamma * odds * (gap + log_total)));
  }
  const double pull = mass + 2 * problem.z_loss * truth.logsumexp;
  for (long c = 0; c < n; ++c) {
    const double log_p = (z[c] - top) / temperature - log_total, p = std::exp(log_p);
    const double slope = cap && std::isfinite(x[c]) ? std::pow(std::cosh(x[c] / cap), -2) : 1;
    if (a[c] != 0 && !problem.focal_gamma) loss += -a[c] * log_p;
    if (p != 0) entropy += -p * log_p;
    truth.log_p.push_back(log_p);
    truth.gradient.push_back(scale * (p * pull - a[c]) * slope / temperature);
    truth.hessian.push_back(scale * p * ((1 - p) * pull + 2 * problem.z_loss * p) / temperature /
                            temperature);
  }
  truth.loss = loss + problem.z_loss * truth.logsumexp * truth.logsumexp;
  truth.entropy = entropy;
  return truth;
}

class Trial {
 public:
  explicit Trial(unsigned seed) : seed_(seed), random_(seed) {}

  bool passes() {
    // Every narrow width in turn, then tiles, blocks, and enough work for threads.
    const long kind = seed_ % 16;
    const long classes = kind < 11   ? 1 + seed_ / 16 * 11 % 143 + kind
                         : kind < 13 ? pick(1, 9)
                                     : pick(144, kind == 15 ? 50000 : 9000);
    const long rows = kind < 11    ? pick(1, 70)
                      : kind == 11 ? 64 * pick(1, 5)
                      : kind == 12 ? pick(1, 12000)
                                   : pick(1, 4);
    const Type type = static_cast<Type>(pick(0, 3));
    wide_ = type == Type::float64;
    GuardedMatrix logits(type, rows, classes, random_), own_out(type, rows, classes, random_);
    GuardedMatrix hessian(type, rows, classes, random_),
        q(static_cast<Type>(pick(0, 3)), rows, classes, random_);
    GuardedMatrix& out = chance() ? logits : own_out;
    std::vector<std::int64_t> labels(rows), prediction(rows);
    std::vector<double> weight(classes), row_weight(rows, 1), losses(rows), lse(rows),
        entropy(rows);
    for (double& w : weight) w = pick(1, 8) / 4.0;

    Problem problem;
    problem.rows = rows, problem.classes = classes, problem.threads = static_cast<int>(pick(1, 4));
    problem.logits = logits, problem.out = out;
    if (chance()) problem.logsumexp = lse.data();
    const bool has_loss = pick(0, 7), soft = has_loss && chance();
    if (has_loss) {
      choose_options(problem);
      if (soft) problem.probabilities = q;
      if (!soft) problem.labels = {labels.data(), Type::int64};
      if (!soft && !problem.label_smoothing && chance()) problem.focal_gamma = pick(1, 4) / 2.0;
      if (chance()) problem.class_weight = weight.data();
      if (chance()) problem.row_weight = {row_weight.data(), Type::float64};
      if (chance() && !problem.softcap) problem.hessian = hessian;
      if (!pick(0, 4)) problem.entropy = entropy.data();
      if (chance()) problem.prediction = prediction.data();
      problem.row_loss = losses.data();
    } else {
      problem.output = pick(0, 1) ? Output::softmax : Output::log_softmax;
    }

    std::vector<RowTruth> truths(rows);
    const double spread = pick(1, 3) == 1 ? 30 : 4;
    double total = 0;
    for (long r = 0; r < rows; ++r) {
      labels[r] = problem.labels.data && !pick(0, 9) ? -100 : pick(0, classes - 1);
      if (problem.row_weight.data) row_weight[r] = pick(0, 4) / 2.0;
      std::vector<double> x(classes), target(classes);
      const long spoiled = pick(0, 30) ? -1 : pick(0, classes - 1);
      for (long c = 0; c < classes; ++c) {
        logits.set(r, c, c && !pick(0, 200) ? -INFINITY : spread * pick(-1000, 1000) / 999);
        if (c == spoiled) logits.set(r, c, chance() ? INFINITY : NAN);
        if (soft) q.set(r, c, pick(0, 100) / 50.0 / classes);
        x[c] = logits.get(r, c), target[c] = soft ? q.get(r, c) : c == labels[r];
      }
      if (labels[r] < 0 || row_weight[r] == 0) continue;
      truths[r] = evaluate_row(problem, x, target, row_weight[r] / 4);
      total += truths[r].loss *= row_weight[r];
    }

    const double loss = evaluate(problem);
    if (has_loss) expect("loss", loss, total / 4, 1);
    for (long r = 0; r < rows; ++r) {
      const RowTruth& truth = truths[r];
      if (problem.logsumexp) expect("logsumexp", column(lse, r), truth.logsumexp, 1);
      if (has_loss) expect("row loss", column(losses, r), truth.loss, 1);
      if (problem.entropy) expect("entropy", column(entropy, r), truth.entropy, 1);
      if (problem.prediction) expect("prediction", prediction[r] == truth.prediction, 1, 0);
      for (long c = 0; c < classes; ++c) {
        const bool counts = !truth.log_p.empty();
        double want = counts ? truth.gradient[c] : 0, floor = counts ? 4.0 / classes : 0;
        if (!has_loss)
          want = problem.output == Output::softmax ? std::exp(truth.log_p[c]) : truth.log_p[c];
        if (has_loss && counts && (c == labels[r] || truth.log_p[c] > -5)) floor = 1;
        expect("output", out.get(r, c), want, floor, out.rounding(want));
        want = counts ? truth.hessian[c] : 0;
        if (problem.hessian.data)
          expect("hessian", hessian.get(r, c), want, floor, hessian.rounding(want));
      }
    }
    return passed_;
  }

  bool passes_divergence() {
    const long classes = seed_ % 4 ? pick(1, 140) : pick(141, 9000),
               rows = pick(1, classes > 140 ? 3 : 70);
    const Type type = static_cast<Type>(pick(0, 3));
    wide_ = type == Type::float64;
    GuardedMatrix logits(type, rows, classes, random_), own_out(type, rows, classes, random_);
    GuardedMatrix teacher(static_cast<Type>(pick(0, 3)), rows, classes, random_);
    GuardedMatrix& out = chance() ? logits : own_out;
    std::vector<double> losses(rows), row_weight(rows), wanted_losses(rows), wanted(rows * classes);
    DivergenceProblem problem;
    problem.rows = rows, problem.classes = classes, problem.threads = static_cast<int>(pick(1, 4));
    problem.logits = logits, problem.teacher = teacher, problem.out = out;
    problem.row_weight = {row_weight.data(), Type::float64}, problem.row_loss = losses.data();
    problem.reduction = Reduction::sum, problem.temperature = 2, problem.beta = pick(0, 2) / 2.0;
    for (long r = 0; r < rows; ++r) {
      row_weight[r] = pick(0, 3);
      for (long c = 0; c < classes; ++c)
        logits.set(r, c, pick(-1000, 1000) / 99.0), teacher.set(r, c, pick(-1000, 1000) / 99.0);
      const auto p = softmax_of_half(logits, r, classes), t = softmax_of_half(teacher, r, classes);
      std::vector<double> u(classes);
      Sum loss, pull;
      for (long c = 0; c < classes; ++c) {
        const double m = (p[c] + t[c]) / 2, beta = problem.beta;
        u[c] = beta == 0   ? p[c] - t[c]
               : beta == 1 ? p[c] * std::log(p[c] / t[c])
                           : p[c] * std::log(p[c] / m) / 2;
        loss += beta == 0   ? t[c] * std::log(t[c] / p[c])
                : beta == 1 ? u[c]
                            : u[c] + t[c] * std::log(t[c] / m) / 2;
        pull += u[c];
      }
      wanted_losses[r] = row_weight[r] * loss;
      for (long c = 0; c < classes; ++c)
        wanted[r * classes + c] = row_weight[r] * (u[c] - p[c] * pull) / 2;
    }
    evaluate_divergence(problem);
    for (long r = 0; r < rows; ++r) {
      expect("divergence", column(losses, r), wanted_losses[r], row_weight[r]);
      for (long c = 0; c < classes; ++c) {
        const double want = wanted[r * classes + c];
        expect("its gradient", out.get(r, c), want, row_weight[r] * std::fmin(1, 20.0 / classes),
               out.rounding(want));
      }
    }
    return passed_;
  }

 private:
  static std::vector<double> softmax_of_half(const GuardedMatrix& logits, long row, long classes) {
    std::vector<double> p(classes);
    Sum total;
    for (long c = 0; c < classes; ++c) total += p[c] = std::exp(logits.get(row, c) / 2);
    for (double& value : p) value /= total;
    return p;
  }

  long pick(long low, long high) { return low + static_cast<long>(random_() % (high - low + 1)); }
  bool chance() { return pick(0, 2) == 0; }

  void choose_options(Problem& problem) {
    problem.normalizer = 4;
    if (chance()) problem.label_smoothing = 0.1;
    if (chance()) problem.temperature = 1.7;
    if (chance()) problem.softcap = 5;
    if (chance()) problem.z_loss = 0.01;
  }

  double column(const std::vector<double>& values, long row) const {
    float single;
    std::memcpy(&single, reinterpret_cast<const char*>(values.data()) + 4 * row, 4);
    return wide_ ? values[row] : single;
  }

  // `floor` is the size of the terms that may have cancelled.
  void expect(const char* what, double got, double want, double floor, double rounding = 0) {
    const double allowed = (wide_ ? 1e-13 : 1e-5) * std::fmax(std::fabs(want), floor) + rounding;
    const bool same = got == want || (std::isnan(got) && std::isnan(want));
    if (same || (std::isfinite(want) && std::fabs(got - want) <= allowed) || !passed_) return;
    std::printf("seed %u: %s is %.17g, should be %.17g\n", seed_, what, got, want);
    passed_ = false;
  }

  const unsigned seed_;
  std::mt19937 random_;
  bool wide_ = false, passed_ = true;
};

}  // namespace

int main(int argc, char** argv) {
  const unsigned problems = argc > 1 ? std::atoi(argv[1]) : 416;
  std::atomic<unsigned> passed{0}, failed{0};
  for (const std::string& name : instruction_sets()) {
    if (argc > 2 && name != argv[2]) continue;
    std::printf("%s\n", name.c_str());
    use_instruction_set(name);
    // Two callers at once, so that they also compete for the pool.
    const auto run_half = [&](unsigned first) {
      for (unsigned seed = first; seed < problems; seed += 2)
        ++(Trial(seed).passes() && (seed % 3 || Trial(seed).passes_divergence()) ? passed : failed);
    };
    std::thread other(run_half, 1);
    run_half(0);
    other.join();
  }
  std::printf("core: %u passed, %u failed\n", passed.load(), failed.load());
  return failed != 0 || passed == 0;
}
