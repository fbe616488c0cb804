// The second sweep over a tile, once its group of rows is finished.
#pragma once

#include "losses/cross_entropy/finish.h"

namespace fused_xent::FUSED_XENT_TARGET {

// How a tile relates to its rows. The default is whole rows.
template <class T>
struct RowPart {
  T to_row = 1;  // turns the tile's exponentials into the row's
  bool holds_top = true;
};

// Turns e into p in the rows whose `factor` cannot include that without underflow.
template <class T, class Span>
FX_PASS void scale_early(const Tile<T, Span>& tile, const T* factors, T to_row) {
  for (const Index r : tile.rows) {
    const auto factor = tile.span.per_row(factors + r) * to_row;
    tile.span.write(tile.exps[r],
                    [&](auto at) FX_LAMBDA { return at.load(tile.exps[r]) * factor; });
  }
}

// The gradient is e * factor - a * scale. That could cancel at one class, whose value is the
// group's `pivot`: with probabilities it goes where e = pivot_at, and otherwise at the label.
template <class T, class Span>
FX_PASS void write_gradient(const Plan<T>& plan, const Tile<T, Span>& given,
                            const CrossEntropyRows<T>& group, const RowPart<T> part) {
  const auto tile = given;
  const Span span = tile.span;
  const auto write_row = [&](Index r, auto gradient) FX_LAMBDA {
    if (!plan.has_labels) return span.write(tile.out[r], gradient);
    span.write_except(tile.out[r], tile.own_class(group.label, r), span.per_row(group.pivot + r),
                      gradient);
  };
  if (!plan.has_mass) {
    for (const Index r : tile.rows) {
      const auto factor = span.per_row(group.factor + r) * part.to_row;
      write_row(r, [&](auto at) FX_LAMBDA { return at.load(tile.exps[r]) * factor; });
    }
    return;
  }
  tile.with_masses(plan, [&](auto mass) FX_LAMBDA {
    for (const Index r : tile.rows) {
      const auto e = tile.exps[r];
      const auto factor = span.per_row(group.factor + r) * part.to_row;
      const auto minus_scale = -span.per_row(group.scale + r);
      const auto gradient = [&](auto at) FX_LAMBDA {
        return fma(at.load(e), factor, mass(at, r) * minus_scale);
      };
      if (tile.probabilities.data && part.holds_top) {
        const auto pivot = span.per_row(group.pivot + r),
                   pivot_at = span.per_row(group.pivot_at + r);
        span.write(tile.out[r], [&](auto at) FX_LAMBDA {
          return select(at.load(e) == pivot_at, pivot, gradient(at));
        });
      } else {
        write_row(r, gradient);
      }
    }
  });
}

template <class T, class Span>
FX_PASS void apply_slopes(const Tile<T, Span>& given) {
  const auto tile = given;
  for (const Index r : tile.rows) {
    tile.span.write(tile.out[r], [&](auto at) FX_LAMBDA {
      return at.load(tile.out[r]) * at.load(tile.side[r]);
    });
  }
}

// h = p ((1 - p) curvature + p z_curvature). At the top class, 1 - p is the group's `top_rest`.
template <class T, class Span>
FX_PASS void write_hessian(const Tile<T, Span>& given, const CrossEntropyRows<T>& group,
                           const Stream ahead, const RowPart<T> part) {
  const auto tile = given;
  const T top_at = part.holds_top ? 1 : kNoClass;
  for (const Index r : tile.rows) {
    const auto to_p = tile.span.per_row(group.to_p + r) * part.to_row;
    const auto top_rest = tile.span.per_row(group.top_rest + r);
    const auto curvature = tile.span.per_row(group.curvature + r);
    const auto z_curvature = tile.span.per_row(group.z_curvature + r);
    tile.span.write(tile.side[r], [&](auto at) FX_LAMBDA {
      at.prefetch(ahead, r);
      const auto e = at.load(tile.exps[r]), p = e * to_p;
      return p * fma(select(e == top_at, top_rest, 1 - p), curvature, p * z_curvature);
    });
  }
}

template <class T, class Span>
FX_PASS void write_log_softmax(const Tile<T, Span>& given, const CrossEntropyRows<T>& group) {
  const auto tile = given;
  for (const Index r : tile.rows) {
    const auto top = tile.span.per_row(group.sums.reference + r),
               log_total = tile.span.per_row(group.log_total + r);
    tile.span.write(tile.out[r],
                    [&](auto at) FX_LAMBDA { return at.load(tile.logits[r]) - top - log_total; });
  }
}

// Leaves the output in the tile's out and the Hessian in its side. Rows that do not count hold
// anything. The log-softmax comes from the tile's logits, and the rest from its exponentials.
template <class T, class Mover>
FX_INLINE void write_outputs(const Plan<T>& plan, const Mover& mover,
                             const Tile<T, typename Mover::Span>& tile,
                             const CrossEntropyRows<T>& group, RowPart<T> part = {}) {
  if (plan.problem.output == Output::log_softmax) return write_log_softmax(tile, group);
  if (plan.problem.hessian.data)
    write_hessian(tile, group, mover.look_ahead(plan.problem.hessian), part);
  if (group.has_early_factor) scale_early(tile, group.early_factor, part.to_row), part.to_row = 1;
  write_gradient(plan, tile, group, part);
  if (plan.problem.softcap) apply_slopes(tile);
}

}  // namespace fused_xent::FUSED_XENT_TARGET
