"""The one way to run a shot."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import torch

from vfx_stylize.domains.domain import MIN_KEYFRAME_COVERAGE
from vfx_stylize.domains.statistics import measure_shot
from vfx_stylize.methods.edit import Edit
from vfx_stylize.methods.method import Method
from vfx_stylize.methods.schedule import StepSchedule
from vfx_stylize.pipeline.camera_check import check_cameras
from vfx_stylize.pipeline.change_monitor import ChangeMonitor
from vfx_stylize.pipeline.resolve import build_keyframe_graph
from vfx_stylize.pipeline.result_store import FrameResult, ResultStore
from vfx_stylize.pipeline.setup import create_method, open_domain, prepare_domain, start_report
from vfx_stylize.progress import ProgressReporter, Report
from vfx_stylize.sources.source import Shot
from vfx_stylize.sources.style_image import Style
from vfx_stylize.temporal.keyframes import KeyframeGraph


@dataclass(frozen=True)
class Operation:
    kind: Literal["solve", "blend", "write"]
    """Solve a keyframe; blend keyframes into a frame's edit; apply that edit and write the frame."""
    index: int


def run_shot(
    shot: Shot,
    frames: Sequence[int],
    styles: Sequence[Style | None],
    store: ResultStore,
    reporter: ProgressReporter,
    shared_keyframes: Sequence[int] = (),
    measured_indices: Sequence[int] | None = None,
) -> Report:
    """Stylize `frames`, which are ascending indices, into `store`, and leave `shared_keyframes` there too.

    A frame's result depends on the shot and the settings, and never on which other frames were requested.
    `measured_indices` are the frames that decide the defaults. By default they are selected from the whole shot.
    """
    settings, graph = shot.settings, build_keyframe_graph(shot)
    with ExitStack() as stack:
        domain = stack.enter_context(open_domain(shot, reporter))
        reader = stack.enter_context(ThreadPoolExecutor(1, "vfx-stylize-reader"))
        report, method = start_report(domain), None
        statistics = None if settings.controls.is_identity else measure_shot(shot, domain.device, measured_indices)
        if statistics:
            check_cameras(shot, statistics.frame_indices)
            report = prepare_domain(domain, statistics, styles, report)
            method = create_method(domain, styles, reporter.advance) if settings.objective.has_style else None
        else:
            cause = "Strength is 0" if settings.controls.is_identity else "The shot holds nothing to see"
            reporter.notify(f"{cause}, so nothing changes")
        store.begin()

        requests = list(_iter_requests(graph, frames, shared_keyframes if method else (), statistics is not None))
        reporter.set_total(_count_steps(requests, graph, method, store) + len(frames))
        next_frames = dict(pairwise(frames))
        monitor = ChangeMonitor(domain, styles) if statistics else None
        keyframes: dict[int, Edit] = {}
        edits: dict[int, Edit] = {}
        for request in requests:
            if request.kind != "write":
                oldest = request.index - graph.radius - graph.spacing
                domain.evict_before(oldest)
                # After a jump ahead, the chain continues from the latest keyframe before the window.
                latest = max((keyframe for keyframe in keyframes if keyframe <= oldest), default=0)
                keyframes = {keyframe: edit for keyframe, edit in keyframes.items() if keyframe >= latest}
            if request.kind == "solve" and store.load_keyframe(request.index) is not None:
                continue
            if request.kind == "blend":
                for index in _select_prefetched_frames(graph, request.index, next_frames.get(request.index)):
                    shot.source.prefetch_frame(index, reader)

            pending = [request]
            while pending:
                kind, index = (operation := pending.pop()).kind, operation.index
                if kind == "write":
                    file, changes = domain.apply_edit(index, {i: edits.get(i) for i in graph.get_edit_frames(index)})
                    if monitor:
                        monitor.record_frame(index, changes)
                    store.write_frame(FrameResult(index, file, changes, edits.get(index), report))
                    edits = {i: edit for i, edit in edits.items() if i > index - graph.frame_radius}
                    reporter.advance(1)
                    continue
                if kind == "solve" and (arrays := store.load_keyframe(index)) is not None:
                    tensors = {name: torch.tensor(array, device=domain.device) for name, array in arrays.items()}
                    keyframes[index] = domain.unpack_keyframe(index, tensors)
                    continue
                weights, schedule = _plan_operation(operation, graph, method)
                if unsolved := sorted(weights.keys() - keyframes.keys()):
                    pending += [operation, Operation("solve", unsolved[0])]
                    continue

                rng = np.random.default_rng([settings.solver.seed, index, kind == "solve"])
                target = domain.find_solved_frame(index) if kind == "solve" else index
                terms = {domain.find_solved_frame(i): (keyframes[i], weights[i]) for i in sorted(weights)}
                edit = domain.advect_edits(target, terms)
                inherited_count = max((len(keyframes[i].values) for i in weights), default=len(edit.values))
                if method and kind == "solve" and inherited_count < MIN_KEYFRAME_COVERAGE * len(edit.values):
                    schedule = method.get_schedule("anchor")  # A burst inherits no motifs to refine.
                del terms
                if method and schedule.step_count:
                    edit = method.solve_keyframe(domain.load_support_frames(target, edit), edit, schedule, rng)
                if kind == "blend":
                    edits[index] = domain.finish_edit(index, edit)
                else:
                    keyframes[index] = edit = domain.finish_keyframe(edit, rng)
                    if store.keeps_keyframes:
                        store.save_keyframe(index, {k: v.cpu().numpy() for k, v in domain.pack_keyframe(edit).items()})
                del edit
        if monitor and (notice := monitor.get_notice()):
            reporter.notify(notice)
        return report


def _select_prefetched_frames(graph: KeyframeGraph, index: int, next_index: int | None) -> list[int]:
    """Return the frames to decode while frame `index` is blended. The source keeps the last three that it was given."""
    if graph.radius > 1:
        return [index]
    indices = [index + graph.radius, index, *([] if next_index is None else [next_index + graph.radius])]
    return [other for other in indices if other < graph.frame_count]


def _iter_requests(
    graph: KeyframeGraph, frames: Sequence[int], shared_keyframes: Sequence[int], has_edits: bool
) -> Iterator[Operation]:
    """Yield the operations that were asked for. `run_shot` adds the solves that they depend on."""
    blended: set[int] = set()
    for index in frames:
        if has_edits:
            yield from (Operation("blend", other) for other in graph.get_edit_frames(index) if other not in blended)
            blended.update(graph.get_edit_frames(index))
        yield Operation("write", index)
    yield from (Operation("solve", keyframe) for keyframe in shared_keyframes)


def _plan_operation(
    operation: Operation, graph: KeyframeGraph, method: Method | None
) -> tuple[dict[int, float], StepSchedule]:
    """Return the weights of the keyframes that an operation starts from, and its solver steps."""
    if method is None or operation.kind == "write":
        return {}, StepSchedule()
    if graph.frame_count == 1:
        return {}, method.get_schedule("still")
    if operation.kind == "solve":
        weights = graph.get_dependencies(operation.index)
        return weights, method.get_schedule("keyframe" if weights else "anchor")
    # Between spaced keyframes, every frame takes a few steps, so that keyframes are no sharper than the rest.
    schedule = method.get_schedule("in_between") if graph.spacing > 1 else StepSchedule()
    return graph.get_blend_weights(operation.index), schedule


def _count_steps(requests: Sequence[Operation], graph: KeyframeGraph, method: Method | None, store: ResultStore) -> int:
    step_counts: dict[Operation, int] = {}
    pending = list(requests)
    while pending:
        operation = pending.pop()
        if operation not in step_counts and not (operation.kind == "solve" and store.has_keyframe(operation.index)):
            weights, schedule = _plan_operation(operation, graph, method)
            step_counts[operation] = schedule.step_count
            pending += [Operation("solve", keyframe) for keyframe in weights]
    return sum(step_counts.values())
