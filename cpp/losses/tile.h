// A tile is what the sweeps work on: some rows, and some or all of their classes, as values of T.
#pragma once

#include "losses/plan.h"
#include "tiles/row_set.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T, class Span>
struct Tile {
  Span span;
  SpanList rows;
  Index first_class = 0;

  Plane<const T> logits{}, probabilities{};
  // These may be each other, or the logits.
  Plane<T> exps{}, out{};
  Plane<T> side{};  // the softcap's slopes or the Hessian

  // The labels of a span's rows, counted from the tile's first class.
  FX_INLINE auto own_class(const Int<T>* labels, Index r) const {
    return span.class_of(labels + r, first_class);
  }

  // Calls use(mass), where mass(cursor, row) is the target mass a. Each kind gets its own loop.
  template <class Use>
  FX_INLINE void with_masses(const Plan<T>& plan, Use use) const {
    const T keep = plan.keep, share = plan.share;
    const Plane<const T> q = probabilities;
    const T* w = plan.weights ? plan.weights + first_class : nullptr;
    if (q.data && w) {
      use([=](auto at, Index r)
              FX_LAMBDA { return at.per_class(w) * fma(at.load(q[r]), keep, share); });
    } else if (q.data) {
      use([=](auto at, Index r) FX_LAMBDA { return fma(at.load(q[r]), keep, share); });
    } else if (w) {
      use([=](auto at, Index) FX_LAMBDA { return at.per_class(w) * share; });
    } else {
      use([=](auto at, Index) FX_LAMBDA { return typename decltype(at)::V(share); });
    }
  }
};

// Moves the tile's logits to `to`, capped, and their slopes to its side.
template <class T, class Span>
FX_PASS void apply_softcap(const Softcap<T> softcap, Tile<T, Span>& capped, const Plane<T> to) {
  const Tile<T, Span> tile = capped;
  for (const Index r : tile.rows) {
    tile.span.each([&](auto at) FX_LAMBDA {
      typename decltype(at)::V slope;
      const auto z = softcap(at.load(tile.logits[r]), slope);
      at.store(tile.side[r], slope, tile.logits[r]);
      at.store(to[r], z, tile.logits[r]);
    });
  }
  capped.logits = to;
}

}  // namespace fused_xent::FUSED_XENT_TARGET
