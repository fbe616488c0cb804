"""The cross-entropy's kernel. It runs the stages that lie between its inputs and its outputs.

| Source       | Stages                    | Last output                          |
| labels       | none                      | the mean's denominator, as the loss  |
| logits       | measure, or up to write   | statistics, the loss, or a gradient  |
| statistics   | merge, or up to finish    | fewer statistics, or the loss        |
| coefficients | write                     | a gradient                           |
"""

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from fused_xent._backends.triton import finish, statistics, tiles
from fused_xent._backends.triton.arithmetic import make_unit, number, product
from fused_xent._backends.triton.finish import Coefficients
from fused_xent._backends.triton.measure import measure
from fused_xent._backends.triton.operands import Operands, Options
from fused_xent._backends.triton.tiles import Matrix, Rows, row_start
from fused_xent._backends.triton.write import write


@triton.jit
def _emit(column: tensor, rows: Rows, values: tensor) -> None:
    if column is not None:
        tl.store(column + rows.number, tl.where(rows.weight != 0, values, 0), rows.exists)


@tiles.kernel
def cross_entropy(
    logits: tensor,
    logits_outer: tensor,
    logits_inner: tensor,
    logits_step: tensor,
    other: tensor,
    other_outer: tensor,
    other_inner: tensor,
    other_step: tensor,
    out: tensor,
    out_outer: tensor,
    out_inner: tensor,
    out_step: tensor,
    hessian: tensor,
    hessian_outer: tensor,
    hessian_inner: tensor,
    hessian_step: tensor,
    labels: tensor,
    sample_weight: tensor,
    weight: tensor,
    normalizer: tensor,
    upstream: tensor,
    row_upstream: tensor,
    saved: tensor,
    to_save: tensor,
    kept: tensor,
    row_loss: tensor,
    logsumexp: tensor,
    entropy: tensor,
    prediction: tensor,
    sums: tensor,
    loss: tensor,
    rows: tensor,
    inner: tensor,
    classes: tensor,
    first_class: tensor,
    all_classes: tensor,
    ignore_index: tensor,
    pieces: tensor,
    parts: tensor,
    span: tensor,
    divisor: float64,
    gradient_scale: float64,
    rate: float64,
    high: float64,
    low: float64,
    inverse_temperature: float64,
    cap: float64,
    cap_rate: float64,
    cap_high: float64,
    cap_low: float64,
    keep: float64,
    share: float64,
    z_loss: float64,
    gamma_high: float64,
    gamma_low: float64,
    TILING: constexpr,
    WORK: constexpr,
    SOURCE: constexpr,
    OWN_DENOMINATOR: constexpr,
) -> None:
    """`other` is the probabilities. `kept` is the inverse divisor, and then the coefficients."""
    row, part = tiles.find_rows(parts, TILING)
    first, end = tiles.find_pieces(part, span, pieces, TILING)
    own = tiles.read_rows(row, rows, labels, sample_weight, ignore_index, all_classes)
    counted, size = own.weight != 0, rows.to(tl.int64)
    unit, half_cap = make_unit(rate, high, low), make_unit(cap_rate, cap_high, cap_low)
    options = Options(
        unit, inverse_temperature, cap, half_cap, keep, share, z_loss, gamma_high, gamma_low
    )
    x = Matrix(logits, row_start(row, rows, inner, logits_outer, logits_inner), logits_step)
    q = Matrix(other, row_start(row, rows, inner, other_outer, other_inner), other_step)
    grad = Matrix(out, row_start(row, rows, inner, out_outer, out_inner), out_step)
    given = Operands(
        own, x, q, weight, classes, first_class, x.start if out is None else grad.start
    )
    label_weight = tl.full(row.shape, 1, WORK.mass_type)
    if weight is not None and labels is not None:
        label_weight = tl.load(weight + own.label, own.label >= 0, 1).to(WORK.mass_type)
    if kept is not None:
        column = (kept + 1).to(tl.pointer_type(WORK.mass_type)) + row

    if SOURCE == "logits":
        found = measure(given, options, first, end, TILING, WORK)
    elif SOURCE == "statistics":
        lane = part * TILING.lanes + tiles.lanes(TILING)
        at, exists = saved + row * classes + lane, own.exists & (lane < classes)
        found = statistics.merge_saved(at, size * classes, exists, unit, TILING, WORK)

    if to_save is not None:
        statistics.save(to_save + row * parts + part, size * parts, found, own.exists, WORK)
    elif SOURCE == "coefficients":
        coefficients = Coefficients(
            tl.load(column, own.exists, 0),
            tl.load(column + size, own.exists, 0),
            tl.load(column + 2 * size, own.exists, 0),
            tl.load(column + 3 * size, own.exists, 0),
        )
    else:
        # A bad label spoils its own row and the loss, and leaves the other rows' gradients.
        shares = product(own.weight, label_weight.to(float64))
        shares = shares if labels is None else tl.where(counted & (own.label < 0), 1, shares)
        weighted = shares
        if SOURCE != "labels":
            finished = finish.finish(found, label_weight, options, WORK)
            coefficients = finished.coefficients
            weighted = product(own.weight, finished.loss.to(float64))
            _emit(row_loss, own, weighted)
            _emit(logsumexp, own, finished.logsumexp)
            _emit(entropy, own, finished.entropy)
            if prediction is not None:
                tl.store(prediction + row, -1, own.exists & ~counted)
            if kept is not None:
                for field in tl.static_range(4):
                    tl.store(column + field * size, coefficients[field], own.exists)
        if loss is not None:
            total, denominator = tl.sum(weighted), tl.sum(shares) if OWN_DENOMINATOR else 0.0
            if tl.num_programs(0) == 1:
                finish.conclude(
                    loss, kept, total, denominator, normalizer, divisor, OWN_DENOMINATOR
                )
            else:
                tl.store(sums + tl.program_id(0), total)
                tl.store(sums + tl.num_programs(0) + tl.program_id(0), denominator)

    if out is not None:
        scale, factor = own.weight, number(gradient_scale, float64)
        if SOURCE == "logits":
            tl.debug_barrier()  # In place, no thread may write while another still measures.
        if WORK.is_reduced:
            if SOURCE == "logits":
                inverse = finish.invert(finish.given_denominator(normalizer, divisor))
            else:
                inverse = tl.load(kept)
            inverse = tl.full(row.shape, inverse, float64)
            counted, scale = counted & (inverse != 0), scale * inverse
        if row_upstream is not None:
            each = tl.load(row_upstream + row, own.exists, 0).to(float64)
            counted, scale = counted & (each != 0), scale * each
        if upstream is not None:
            factor *= tl.load(upstream).to(float64)
        start = row_start(row, rows, inner, hessian_outer, hessian_inner)
        second = Matrix(hessian, start, hessian_step)
        write(
            grad,
            second,
            given,
            options,
            coefficients,
            counted,
            scale,
            factor,
            first,
            end,
            TILING,
            WORK,
        )
