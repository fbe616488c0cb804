// The first sweep over a tile. Logits z are capped but not yet divided by the temperature, and
// e = exp((z - max) / temperature) is 1 at the top class.
//
// Each pass runs over all rows before the next begins. That lets the rows' latencies overlap, and
// keeps the tests for options out of the loops.
#pragma once

#include "losses/tile.h"

namespace fused_xent::FUSED_XENT_TARGET {

// `rest`, `low_mass` and `top_mass` keep the top class apart: on a confident row the others would
// vanish in a sum with it.
template <class T, Index kRows>
struct Sums {
  T max[kRows];
  T total[kRows];     // sum of e
  T rest[kRows];      // total - 1
  T mass[kRows];      // sum of a
  T gap[kRows];       // sum of a (max - z)
  T spread[kRows];    // sum of e (max - z), for the entropy
  T low_mass[kRows];  // sum of a where e < 1, if the top class stands alone
  T top_mass[kRows];  // a where e = 1, likewise
};

// Below this total only one class has e = 1. Above it, total - 1 cancels next to nothing.
constexpr double kLoneTop = 1.95;

// What the pass of exponentials, which has time to spare, fetches for later.
struct Streams {
  Stream logits, out, probabilities;
};

// Moves the tile's logits to its values, capped, and their slopes to its side.
template <class T, class Span>
FX_PASS void apply_softcap(const Softcap<T> softcap, Tile<T, Span>& capped) {
  const Tile<T, Span> tile = capped;
  for (const Index r : tile.rows) {
    tile.span.each([&](auto at) FX_LAMBDA {
      typename decltype(at)::V slope;
      const auto z = softcap(at.load(tile.logits[r]), slope);
      at.store(tile.side[r], slope, tile.logits[r]);
      at.store(tile.values[r], z, tile.logits[r]);
    });
  }
  capped.logits = tile.values;
}

template <class T, class Span>
FX_PASS void pick_label_logits(const Tile<T, Span>& given, const Int<T>* labels, T* picked) {
  const auto tile = given;
  for (const Index r : tile.rows)
    Span::put(picked + r, tile.span.pick(tile.logits[r], tile.own_class(labels + r)));
}

template <class T, class Span>
FX_PASS void find_maxima(const Tile<T, Span>& given, T* max) {
  const auto tile = given;
  for (const Index r : tile.rows) Span::put(max + r, tile.span.largest(tile.logits[r]));
}

template <class T, class Span>
FX_PASS void sum_masses(const Plan<T>& plan, const Tile<T, Span>& given, const T* max, T* masses,
                        T* gaps) {
  const auto tile = given;
  tile.with_masses(plan, [&](auto mass) FX_LAMBDA {
    for (const Index r : tile.rows) {
      const auto top = tile.span.per_row(max + r);
      const auto found = tile.span.sum([&](auto at) FX_LAMBDA {
        const auto a = mass(at, r);
        return pair(a, select(a == 0, 0, a * (top - at.load(tile.logits[r]))));
      });
      Span::put(masses + r, found.first), Span::put(gaps + r, found.second);
    }
  });
}

template <bool kUnitIs1, class T, class Span>
FX_PASS void exponentiate(const Plan<T>& plan, const Tile<T, Span>& given, const Streams& ahead,
                          const T* max, T* totals, T* spreads) {
  const Exp<T> exp = plan.exp;
  const Streams streams = ahead;
  const auto tile = given;
  for (const Index r : tile.rows) {
    const auto top = tile.span.per_row(max + r);
    const auto exponential = [&](auto at, auto shifted) FX_LAMBDA {
      at.prefetch(streams.logits, r);
      at.prefetch(streams.out, r);
      if (streams.probabilities.class_bytes) at.prefetch(streams.probabilities, r);
      const auto e = exp.template operator()<kUnitIs1>(shifted);
      at.store(tile.values[r], e, tile.logits[r]);
      return e;
    };
    if (spreads) {
      const auto found = tile.span.sum([&](auto at) FX_LAMBDA {
        const auto shifted = at.load(tile.logits[r]) - top, e = exponential(at, shifted);
        return pair(e, select(e == 0, 0, -e * shifted));
      });
      Span::put(totals + r, found.first), Span::put(spreads + r, found.second);
    } else {
      const auto found = tile.span.sum(
          [&](auto at) FX_LAMBDA { return pair(exponential(at, at.load(tile.logits[r]) - top)); });
      Span::put(totals + r, found.first);
    }
  }
}

// Sums again without the top class. A row with no finite logit gets rest = -1.
template <class T, class Span>
FX_PASS void sum_others(const Tile<T, Span>& given, const T* totals, T* rests) {
  const auto tile = given;
  for (const Index r : tile.rows) {
    const auto others = tile.span.sum([&](auto at) FX_LAMBDA {
      const auto e = at.load(tile.values[r]);
      return pair(select(e == 1, 0, e));
    });
    const auto total = tile.span.per_row(totals + r);
    Span::put(rests + r, select((total < T(kLoneTop)) & (total > 0), others.first, total - 1));
  }
}

template <class T, class Span>
FX_PASS void split_masses(const Plan<T>& plan, const Tile<T, Span>& given, T* low, T* top) {
  const auto tile = given;
  tile.with_masses(plan, [&](auto mass) FX_LAMBDA {
    for (const Index r : tile.rows) {
      const auto found = tile.span.sum([&](auto at) FX_LAMBDA {
        const auto a = mass(at, r);
        const auto is_top = at.load(tile.values[r]) == 1;
        return pair(select(is_top, 0, a), select(is_top, a, 0));
      });
      Span::put(low + r, found.first), Span::put(top + r, found.second);
    }
  });
}

// Leaves e in the tile's values. A row whose maximum is below `top_so_far` has its top class in
// another tile. If the problem brings its statistics, `sums` holds them, and only e is computed.
template <class T, class Span, Index kRows>
FX_INLINE void measure(const Plan<T>& plan, Tile<T, Span>& tile, const Streams& streams,
                       Sums<T, kRows>& sums, T top_so_far = kLowest<T>) {
  const bool is_measured = plan.problem.statistics;
  if (!is_measured) find_maxima(tile, sums.max);
  if (!is_measured && plan.has_mass) sum_masses(plan, tile, sums.max, sums.mass, sums.gap);
  T* const spreads = plan.problem.entropy ? sums.spread : nullptr;
  if (plan.problem.temperature == 1) {
    exponentiate<true>(plan, tile, streams, sums.max, sums.total, spreads);
  } else {
    exponentiate<false>(plan, tile, streams, sums.max, sums.total, spreads);
  }
  if (is_measured) return;

  int confident[kRows];
  const SpanList all_rows = tile.rows;
  if constexpr (Span::kRows == 1) {
    Index count = 0;
    for (const int r : tile.rows) {
      sums.rest[r] = sums.total[r] - 1;
      confident[count] = r;
      count += (sums.total[r] < T(kLoneTop)) & (sums.max[r] >= top_so_far);
    }
    tile.rows = {confident, count};
  }
  sum_others(tile, sums.total, sums.rest);
  if (plan.has_probabilities || (plan.has_mass && plan.problem.measured))
    split_masses(plan, tile, sums.low_mass, sums.top_mass);
  tile.rows = all_rows;
}

}  // namespace fused_xent::FUSED_XENT_TARGET
