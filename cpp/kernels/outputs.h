// The second sweep over row r of a finished group, for either span.
#pragma once

#include "kernels/row_group.h"

namespace fused_xent::FUSED_XENT_TARGET {

// How a span's exponentials relate to its row's. The default is a whole row.
template <class T>
struct RowPart {
  T to_row = 1;
  bool holds_top = true;
};

// Turns e into e * factor - a * scale. That could cancel at one class, whose value is the group's
// `pivot`: with labels the caller puts it in place; with probabilities it goes where e = pivot_at.
template <class Span, class T>
FX_INLINE void write_gradient(const Span span, const RowGroup<T>& group, Index r, RowPart<T> part,
                              const Masses<T>& masses, T* e) {
  using Value = typename Span::Value;
  const Value factor = span.per_row(group.factor + r) * part.to_row;
  if (!masses.plan.has_mass) {
    return span.each([&](auto at) FX_LAMBDA { at.store(e, at.load(e) * factor); });
  }
  const Value minus_scale = -span.per_row(group.scale + r), pivot = span.per_row(group.pivot + r);
  masses.visit([&](auto mass) FX_LAMBDA {
    const auto gradient = [&](auto at)
                              FX_LAMBDA { return fma(at.load(e), factor, mass(at) * minus_scale); };
    if (masses.probabilities && part.holds_top) {
      const Value pivot_at = span.per_row(group.pivot_at + r);
      span.each([&](auto at) FX_LAMBDA {
        at.store(e, select(at.load(e) == pivot_at, pivot, gradient(at)));
      });
    } else {
      span.each([&](auto at) FX_LAMBDA { at.store(e, gradient(at)); });
    }
  });
}

template <class Span, class T>
FX_INLINE void multiply(const Span span, const T* slopes, T* g) {
  span.each([&](auto at) FX_LAMBDA { at.store(g, at.load(g) * at.load(slopes)); });
}

// h = p ((1 - p) curvature + p z_curvature). At the top class, 1 - p is the group's `top_rest`.
template <class Span, class T>
FX_INLINE void write_hessian(const Span span, const RowGroup<T>& group, Index r, RowPart<T> part,
                             const T* e, T* h) {
  const auto to_p = span.per_row(group.to_p + r) * part.to_row;
  const auto top_rest = span.per_row(group.top_rest + r);
  const auto curvature = span.per_row(group.curvature + r);
  const auto z_curvature = span.per_row(group.z_curvature + r);
  const T top_at = part.holds_top ? 1 : kNoClass;
  span.each([&](auto at) FX_LAMBDA {
    const auto value = at.load(e), p = value * to_p;
    at.store(h, p * fma(select(value == top_at, top_rest, 1 - p), curvature, p * z_curvature));
  });
}

template <class Span, class T>
FX_INLINE void write_log_softmax(const Span span, const RowGroup<T>& group, Index r,
                                 T inverse_temperature, const T* z, T* out) {
  const auto top = span.per_row(group.top + r),
             minus_log_total = -span.per_row(group.log_total + r);
  span.each([&](auto at) FX_LAMBDA {
    at.store(out, fma(at.load(z) - top, inverse_temperature, minus_log_total));
  });
}

}  // namespace fused_xent::FUSED_XENT_TARGET
