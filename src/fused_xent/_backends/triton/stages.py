"""The kernel of both losses. It runs the stages that lie between its inputs and its outputs.

| Source       | Stages                    | Last output                          |
| labels       | none                      | the mean's denominator, as the loss  |
| logits       | measure, or up to write   | statistics, the loss, or a gradient  |
| statistics   | merge, or up to finish    | fewer statistics, or the loss        |
| coefficients | write                     | a gradient                           |
"""

import triton
import triton.language as tl
from triton.language import constexpr, float64, tensor

from fused_xent._backends.triton import divergence, finish, statistics, tiles
from fused_xent._backends.triton.arithmetic import make_unit, number, product
from fused_xent._backends.triton.measure import measure
from fused_xent._backends.triton.operands import Operands, Options, Output
from fused_xent._backends.triton.tiles import Matrix, Rows, Stretch, row_start
from fused_xent._backends.triton.write import write


@triton.jit
def _emit(column: tensor, rows: Rows, values: tensor, TILING: constexpr) -> None:
    if column is not None:
        values = tl.where(rows.weight != 0, values, 0)
        tiles.store_rows(column, rows.number, values, rows.exists, TILING)


@tiles.kernel
def softmax_loss(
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
    teacher_cap: float64,
    teacher_cap_rate: float64,
    teacher_cap_high: float64,
    teacher_cap_low: float64,
    teacher_share: float64,
    student_share: float64,
    TILING: constexpr,
    WORK: constexpr,
    SOURCE: constexpr,
    OWN_DENOMINATOR: constexpr,
) -> None:
    """`kept` holds the inverse of the divisor, and then each row's coefficients."""
    KEPT: constexpr = WORK.coefficients
    row, part = tiles.find_rows(parts, TILING)
    tile_rows = tiles.read_rows(row, rows, labels, sample_weight, ignore_index, all_classes)
    counted, size = tile_rows.weight != 0, rows.to(tl.int64)
    options = Options(
        make_unit(rate, high, low),
        inverse_temperature,
        cap,
        make_unit(cap_rate, cap_high, cap_low),
        keep,
        share,
        z_loss,
        gamma_high,
        gamma_low,
        teacher_cap,
        make_unit(teacher_cap_rate, teacher_cap_high, teacher_cap_low),
        teacher_share,
        student_share,
    )
    x = Matrix(logits, row_start(row, rows, inner, logits_outer, logits_inner), logits_step)
    q = Matrix(other, row_start(row, rows, inner, other_outer, other_inner), other_step)
    grad = Matrix(out, row_start(row, rows, inner, out_outer, out_inner), out_step)
    given = Operands(options, tile_rows, x, q, weight, first_class)
    first_element = x.start if out is None else grad.start
    stretch = Stretch(first_element, classes, part * span, tl.minimum(part * span + span, pieces))
    label_weight = tl.full(row.shape, 1, WORK.mass_type)
    if weight is not None and labels is not None:
        label_weight = tl.load(weight + tile_rows.label, tile_rows.label >= 0, 1).to(WORK.mass_type)
    if kept is not None:
        of_rows = (kept + 1).to(tl.pointer_type(WORK.mass_type))

    if SOURCE == "logits":
        measured = stretch
        if TILING.rows == 1:  # A long row that does not count is not read.
            end = tl.where(tl.sum(tile_rows.weight) == 0, stretch.first, stretch.end)
            measured = Stretch(first_element, classes, stretch.first, end)
        if WORK.is_divergence:
            value, coefficients = divergence.measure(given, measured, TILING, WORK)
        else:
            row_statistics = measure(given, measured, TILING, WORK)
    elif SOURCE == "statistics":
        lane = part * TILING.lanes + tiles.lanes(TILING)
        at, exists = saved + row * classes + lane, tile_rows.exists & (lane < classes)
        row_statistics = statistics.merge_saved(
            at, size * classes, exists, options.temperature, TILING, WORK
        )

    if to_save is not None:
        count = 1 if parts is None else parts
        statistics.save(
            to_save,
            row * count + part,
            size * count,
            row_statistics,
            tile_rows.exists,
            TILING,
            WORK,
        )
    elif SOURCE == "coefficients":
        coefficients = ()
        for field in tl.static_range(KEPT):
            coefficients += (tl.load(of_rows + field * size + row, tile_rows.exists, 0),)
    else:
        # A bad label spoils its own row and the loss, and leaves the other rows' gradients.
        shares = product(tile_rows.weight, label_weight.to(float64))
        shares = shares if labels is None else tl.where(counted & (tile_rows.label < 0), 1, shares)
        weighted = shares
        if SOURCE != "labels":
            if not WORK.is_divergence:
                finished = finish.finish(row_statistics, label_weight, options, WORK)
                value, coefficients = finished.loss, finished.coefficients
                _emit(logsumexp, tile_rows, finished.logsumexp, TILING)
                _emit(entropy, tile_rows, finished.entropy, TILING)
            weighted = product(tile_rows.weight, value.to(float64))
            _emit(row_loss, tile_rows, weighted, TILING)
            if prediction is not None:
                tl.store(prediction + row, -1, tile_rows.exists & ~counted)
            if kept is not None:
                for field in tl.static_range(KEPT):
                    column = of_rows + field * size
                    tiles.store_rows(column, row, coefficients[field], tile_rows.exists, TILING)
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
        scale, factor = tile_rows.weight, number(gradient_scale, float64)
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
            each = tl.load(row_upstream + row, tile_rows.exists, 0).to(float64)
            counted, scale = counted & (each != 0), scale * each
        if upstream is not None:
            factor *= tl.load(upstream).to(float64)
        start = row_start(row, rows, inner, hessian_outer, hessian_inner)
        output = Output(grad, Matrix(hessian, start, hessian_step), counted, scale, scale * factor)
        if WORK.is_divergence:
            divergence.write(given, output, coefficients, stretch, TILING, WORK)
        else:
            write(given, output, coefficients, stretch, TILING, WORK)
