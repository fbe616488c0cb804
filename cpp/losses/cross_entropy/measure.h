// The passes that from_label.h and from_top.h share for the first sweep over a tile. Logits z are
// capped but not yet divided by the temperature, and e = exp((z - reference) / temperature). A
// row's reference is its label's logit or its maximum.
//
// Each pass runs over all rows before the next begins. That lets the rows' latencies overlap, and
// keeps the tests for options out of the loops.
#pragma once

#include "losses/row_group.h"

namespace fused_xent::FUSED_XENT_TARGET {

// `rest`, `low_mass` and `top_mass` keep the top class apart: on a confident row the others would
// vanish in a sum with it.
template <class T, Index kRows>
struct Sums {
  T reference[kRows];
  T label_logit[kRows];  // -inf if another shard has it
  T total[kRows];        // sum of e, without the label when measuring from it
  T rest[kRows];         // total - 1
  T mass[kRows];         // sum of a
  T gap[kRows];          // sum of a (reference - z)
  T spread[kRows];       // sum of e (max - z), for the entropy
  T low_mass[kRows];     // sum of a where e < 1, if the top class stands alone
  T top_mass[kRows];     // a where e = 1, likewise
};

// What the pass of exponentials, which has time to spare, fetches for later.
struct Streams {
  template <class Mover>
  FX_INLINE Streams(const Mover& mover, const Problem& problem, bool streamed)
      : logits(mover.look_ahead(problem.logits, streamed)),
        out(mover.look_ahead(problem.out, streamed)),
        probabilities(mover.look_ahead(problem.probabilities)) {
    // Exponentials that go straight to one row of the output are a stream that the hardware
    // foresees.
    if (Mover::Span::kRows == 1 && streamed) out.class_bytes = 0;
  }

  Stream logits, out, probabilities;
};

template <class T, class Span>
FX_PASS void pick_label_logits(const Tile<T, Span>& given, const Int<T>* labels, T* picked) {
  const auto tile = given;
  for (const Index r : tile.rows)
    Span::put(picked + r, tile.span.pick(tile.logits[r], tile.own_class(labels, r)));
}

template <class T, class Span>
FX_PASS void find_maxima(const Tile<T, Span>& given, T* max) {
  const auto tile = given;
  for (const Index r : tile.rows) Span::put(max + r, tile.span.largest(tile.logits[r]));
}

template <class T, class Span>
FX_PASS void sum_masses(const Plan<T>& plan, const Tile<T, Span>& given, const Stream ahead,
                        const T* references, T* masses, T* gaps) {
  const auto tile = given;
  tile.with_masses(plan, [&](auto mass) FX_LAMBDA {
    for (const Index r : tile.rows) {
      const auto reference = tile.span.per_row(references + r);
      const auto found = tile.span.sum([&](auto at) FX_LAMBDA {
        at.prefetch(ahead, r);
        const auto a = mass(at, r);
        return pair(a, select(a == 0, 0, a * (reference - at.load(tile.logits[r]))));
      });
      Span::put(masses + r, found.first), Span::put(gaps + r, found.second);
    }
  });
}

// What the pass of exponentials finds beside their total.
enum class Also { nothing, spread, gap };

// The labels that the pass of exponentials leaves out. With `logits`, it picks theirs too, as the
// references.
template <class T>
struct LabelsApart {
  const Int<T>* classes;
  T* logits;
};

// With LabelsApart, each row's label gets e = 0, and logits far above the reference a very large e.
template <bool kUnitIs1, Also kAlso, class T, class Span, class Labels>
FX_PASS void exponentiate(const Plan<T>& plan, const Tile<T, Span>& given, const Streams& ahead,
                          const Labels labels, T* references, T* totals, T* seconds) {
  constexpr bool kFromLabel = !std::is_null_pointer_v<Labels>;
  const Exp<T> exp = plan.exp;
  const T minus_share = -plan.share;
  const Streams streams = ahead;
  const auto tile = given;
  for (const Index r : tile.rows) {
    auto reference = tile.span.per_row(references + r);
    decltype(tile.own_class(nullptr, r)) label{};
    if constexpr (kFromLabel) {
      label = tile.own_class(labels.classes, r);
      if (!Span::kIsAcross && labels.logits) {
        reference = tile.span.pick(tile.logits[r], label);
        Span::put(references + r, reference), Span::put(labels.logits + r, reference);
      }
    }
    const auto found = tile.span.sum([&](auto at) FX_LAMBDA {
      at.prefetch(streams.logits, r);
      if (!kFromLabel || Span::kRows > 1 || streams.out.class_bytes) at.prefetch(streams.out, r);
      const auto shifted = at.load(tile.logits[r]) - reference;
      const auto e = exp.template operator()<kUnitIs1>(
          kFromLabel ? at.bounded(shifted, plan.ceilings, label) : shifted);
      at.store(tile.exps[r], e, tile.logits[r]);
      if constexpr (kAlso == Also::spread) return pair(e, select(e == 0, 0, -e * shifted));
      return kAlso == Also::gap ? pair(e, shifted * minus_share) : pair(e);
    });
    Span::put(totals + r, found.first);
    if constexpr (kAlso != Also::nothing) Span::put(seconds + r, found.second);
  }
}

template <Also kAlso, class T, class Span, class Labels, Index kRows>
FX_INLINE void exponentiate(const Plan<T>& plan, const Tile<T, Span>& tile, const Streams& streams,
                            Labels labels, Sums<T, kRows>& sums) {
  const auto pass = plan.problem.temperature == 1 ? exponentiate<true, kAlso, T, Span, Labels>
                                                  : exponentiate<false, kAlso, T, Span, Labels>;
  pass(plan, tile, streams, labels, sums.reference, sums.total,
       kAlso == Also::gap ? sums.gap : sums.spread);
}

}  // namespace fused_xent::FUSED_XENT_TARGET
