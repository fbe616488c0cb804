// Measuring with each row's maximum as its reference, which serves any problem.
#pragma once

#include "losses/cross_entropy/measure.h"

namespace fused_xent::FUSED_XENT_TARGET {

// Sums again without the top class. A row with no finite logit gets rest = -1.
template <class T, class Span>
FX_PASS void sum_others(const Tile<T, Span>& given, const T* totals, T* rests) {
  const auto tile = given;
  for (const Index r : tile.rows) {
    const auto others = tile.span.sum([&](auto at) FX_LAMBDA {
      const auto e = at.load(tile.exps[r]);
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
        const auto is_top = at.load(tile.exps[r]) == 1;
        return pair(select(is_top, 0, a), select(is_top, a, 0));
      });
      Span::put(low + r, found.first), Span::put(top + r, found.second);
    }
  });
}

// Leaves e in the tile's exps. A row whose maximum is below `top_so_far` has its top class in
// another tile. If the problem brings its statistics, `sums` holds them, and only e is computed.
template <class T, class Span, Index kRows>
FX_INLINE void measure_from_top(const Plan<T>& plan, Tile<T, Span>& tile, const Streams& streams,
                                Sums<T, kRows>& sums, T top_so_far = kLowest<T>) {
  const bool is_measured = plan.problem.statistics;
  if (!is_measured) find_maxima(tile, sums.reference);
  if (!is_measured && plan.has_mass)
    sum_masses(plan, tile, streams.probabilities, sums.reference, sums.mass, sums.gap);
  plan.problem.entropy ? exponentiate<Also::spread>(plan, tile, streams, nullptr, sums)
                       : exponentiate<Also::nothing>(plan, tile, streams, nullptr, sums);
  if (is_measured) return;

  int confident[kRows];
  const SpanList all_rows = tile.rows;
  if constexpr (Span::kRows == 1) {
    Index count = 0;
    for (const int r : tile.rows) {
      sums.rest[r] = sums.total[r] - 1;
      confident[count] = r;
      count += (sums.total[r] < T(kLoneTop)) & (sums.reference[r] >= top_so_far);
    }
    tile.rows = {confident, count};
  }
  sum_others(tile, sums.total, sums.rest);
  if (plan.has_probabilities || (plan.has_mass && plan.problem.measured))
    split_masses(plan, tile, sums.low_mass, sums.top_mass);
  tile.rows = all_rows;
}

}  // namespace fused_xent::FUSED_XENT_TARGET
