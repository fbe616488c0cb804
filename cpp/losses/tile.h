// A tile is what the sweeps work on: some rows, and some or all of their classes, as values of T.
#pragma once

#include "losses/plan.h"
#include "tiles/spans.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T>
struct Plane {
  T* data = nullptr;
  Index row_step = 0;

  FX_INLINE T* operator[](Index row) const { return data + row * row_step; }
  operator Plane<const T>() const { return {data, row_step}; }
};

// The first row of each span that is worth computing.
struct SpanList {
  const int* first;
  Index count;

  FX_INLINE const int* begin() const { return first; }
  FX_INLINE const int* end() const { return first + count; }
};

template <class T, class Span>
struct Tile {
  Span span;
  SpanList rows;
  Index first_class = 0;

  Plane<const T> logits{}, probabilities{};
  Plane<T> values{};  // the exponentials, then the output; may be the logits
  Plane<T> side{};    // the softcap's slopes or the Hessian

  // The labels of a span's rows, counted from the tile's first class.
  FX_INLINE auto own_class(const Int<T>* labels) const {
    return span.per_row(labels) - static_cast<Int<T>>(first_class);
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

}  // namespace fused_xent::FUSED_XENT_TARGET
