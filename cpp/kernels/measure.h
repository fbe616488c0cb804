// The first sweep over a row's classes, for either span. Logits z are capped but not yet divided by
// the temperature; e = exp((z - max) / temperature), so e is 1 at the top class.
#pragma once

#include "kernels/plan.h"
#include "kernels/spans.h"

namespace fused_xent::FUSED_XENT_TARGET {

// The target masses a of a span's classes.
template <class T>
struct Masses {
  const Plan<T>& plan;
  const T* probabilities;
  Index first_class;

  // Calls use(mass), where mass(cursor) is a. Each kind of target gets its own loop.
  template <class Use>
  FX_INLINE void visit(Use use) const {
    const T keep = plan.keep, share = plan.share;
    const T* q = probabilities;
    const T* w = plan.weights ? plan.weights + first_class : nullptr;
    if (q && w) {
      use([=](auto at) FX_LAMBDA { return at.per_class(w) * fma(at.load(q), keep, share); });
    } else if (q) {
      use([=](auto at) FX_LAMBDA { return fma(at.load(q), keep, share); });
    } else if (w) {
      use([=](auto at) FX_LAMBDA { return at.per_class(w) * share; });
    } else {
      use([=](auto at) FX_LAMBDA { return typename decltype(at)::V(share); });
    }
  }
};

// What one sweep learns about a row. `rest`, `low_mass` and `top_mass` keep the top class apart:
// on a confident row the others would vanish in a sum with it.
template <class Value>
struct Sums {
  Value max;
  Value total;         // sum of e
  Value rest;          // total - 1
  Value mass = 0;      // sum of a
  Value gap = 0;       // sum of a (max - z)
  Value spread = 0;    // sum of e (max - z), for the entropy
  Value low_mass = 0;  // sum of a where e < 1, if the top class stands alone
  Value top_mass = 0;  // a where e = 1, likewise
};

// Below this total only one class has e = 1. Above it, total - 1 cancels next to nothing.
constexpr double kLoneTop = 1.95;

struct Streams {
  Stream logits, out, probabilities;
};

template <class Span, class T>
FX_INLINE void apply_softcap(const Span span, const Softcap<T> softcap, const T* x, T* z,
                             T* slopes) {
  span.each([&](auto at) FX_LAMBDA {
    typename decltype(at)::V slope;
    at.store(z, softcap(at.load(x), slope));
    at.store(slopes, slope);
  });
}

// Writes e, which may be z itself, and fetches `streams` meanwhile: this loop has time to spare.
template <class Span, class T>
FX_INLINE Sums<typename Span::Value> measure(const Span span, const Masses<T>& masses, const T* z,
                                             T* e, const Streams streams) {
  const Plan<T>& plan = masses.plan;
  const Exp<T> exp = plan.exp;
  const auto top = span.largest(z);
  Sums<typename Span::Value> sums{top, 0, 0};

  if (plan.has_mass) {
    masses.visit([&](auto mass) FX_LAMBDA {
      const auto found = span.sum([&](auto at) FX_LAMBDA {
        const auto a = mass(at);
        return pair(a, select(a == 0, 0, a * (top - at.load(z))));
      });
      sums.mass = found.first, sums.gap = found.second;
    });
  }

  const auto exponential = [&](auto at, auto shifted) FX_LAMBDA {
    at.prefetch(streams.logits);
    at.prefetch(streams.out);
    at.prefetch(streams.probabilities);
    const auto value = exp(shifted);
    at.store(e, value);
    return value;
  };
  if (plan.problem.entropy) {
    const auto found = span.sum([&](auto at) FX_LAMBDA {
      const auto shifted = at.load(z) - top, value = exponential(at, shifted);
      return pair(value, select(value == 0, 0, -value * shifted));
    });
    sums.total = found.first, sums.spread = found.second;
  } else {
    sums.total =
        span.sum([&](auto at) FX_LAMBDA { return pair(exponential(at, at.load(z) - top)); }).first;
  }
  sums.rest = sums.total - 1;
  return sums;
}

// Sums again without the top class. A row with no finite logit keeps rest = -1.
template <class Span, class T>
FX_INLINE void set_top_apart(const Span span, const Masses<T>& masses, const T* e,
                             Sums<typename Span::Value>& sums) {
  const auto others = span.sum([&](auto at) FX_LAMBDA {
    const auto value = at.load(e);
    return pair(select(value == 1, 0, value));
  });
  sums.rest = select((sums.total < T(kLoneTop)) & (sums.total > 0), others.first, sums.rest);
  if (!masses.probabilities) return;
  masses.visit([&](auto mass) FX_LAMBDA {
    const auto found = span.sum([&](auto at) FX_LAMBDA {
      const auto a = mass(at);
      const auto is_top = at.load(e) == 1;
      return pair(select(is_top, 0, a), select(is_top, a, 0));
    });
    sums.low_mass = found.first, sums.top_mass = found.second;
  });
}

// Whether x displaces the best so far. As in NumPy, the first NaN beats everything.
template <class V>
FX_INLINE auto beats(V x, V best) {
  return (x > best) | ((x != x) & (best == best));
}

// Each lane's best value, and the first class that has it.
template <class T>
void find_best(const LaneSpan<T> span, const T* x, T* best_values, Int<T>* best_classes) {
  using V = typename LaneSpan<T>::Value;
  V best = -kInfinity<T>;
  typename V::Mask best_class = 0;
  span.each([&](auto at) FX_LAMBDA {
    const auto better = beats(at.load(x), best);
    best = select(better, at.load(x), best);
    best_class = select(better, static_cast<Int<T>>(at.cls), best_class);
  });
  best.store(best_values);
  best_class.store(best_classes);
}

}  // namespace fused_xent::FUSED_XENT_TARGET
