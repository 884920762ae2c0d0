"""Splitting a shot into tasks so that no keyframe is solved twice. Frames are indices from 0.

A task solves a chain of keyframes, and writes each frame whose last keyframe is in that chain. Between two anchors
there are two chains: one starts at the first anchor, and the other, a stage later, bridges to the second.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from vfx_stylize.temporal.keyframes import KeyframeGraph

INDEPENDENT_CHUNK_SIZE = 16
"""The default number of frames in a task that solves no chain of keyframes."""


@dataclass(eq=False)
class Task:
    stage: int = 0
    keyframes: list[int] = field(default_factory=list)
    frames: list[int] = field(default_factory=list)
    shared_keyframes: set[int] = field(default_factory=set)
    """Those of `keyframes` that later tasks load."""
    dependencies: set[Task] = field(default_factory=set)
    """The tasks whose keyframes it loads."""


def plan_tasks(graph: KeyframeGraph, output_frames: Sequence[int], chunk: int | None) -> list[list[Task]]:
    """Return the tasks of each stage. `chunk` is the approximate frame limit per task, by default a whole chain."""
    if not graph.is_chained:
        chunks = _split_into_chunks(list(output_frames), chunk or INDEPENDENT_CHUNK_SIZE)
        return [[Task(frames=frames) for frames in chunks]]
    windows = {frame: graph.get_required_keyframes(frame) for frame in output_frames}
    required = graph.get_ancestors(set().union(*windows.values()))
    if len(required) * graph.spacing <= (chunk or 0):
        return [[Task(keyframes=sorted(required), frames=list(output_frames))]]
    tasks = [Task(keyframes=chain) for chain in _split_into_chains(graph, required, chunk)]
    owners = {keyframe: task for task in tasks for keyframe in task.keyframes}

    def add_dependencies(task: Task, keyframes: set[int]) -> None:
        for keyframe in keyframes:
            if (owner := owners[keyframe]) is not task:
                owner.shared_keyframes.add(keyframe)
                task.dependencies.add(owner)
                task.stage = max(task.stage, owner.stage + 1)

    # A task depends only on earlier tasks and on anchors, which are in the first stage.
    for task in tasks:
        add_dependencies(task, {start for keyframe in task.keyframes for start in graph.get_dependencies(keyframe)})
    unassigned_frames = []
    for frame, window in windows.items():
        last_stage = max(owners[keyframe].stage for keyframe in window)
        task, *other_tasks = {owners[keyframe] for keyframe in window if owners[keyframe].stage == last_stage}
        if other_tasks:
            unassigned_frames.append(frame)
        else:
            task.frames.append(frame)
            add_dependencies(task, window)
    for frames in _split_into_chunks(unassigned_frames, chunk or INDEPENDENT_CHUNK_SIZE):
        tasks.append(Task(frames=frames))
        add_dependencies(tasks[-1], set().union(*(windows[frame] for frame in frames)))
    stages = defaultdict(list)
    for task in tasks:
        stages[task.stage].append(task)
    return _merge_adjacent_tasks([stages[stage] for stage in sorted(stages)], (chunk or 0) // graph.spacing)


def iter_dependent_frames(graph: KeyframeGraph, task: Task, output_frames: Sequence[int]) -> Iterator[int]:
    """Yield those of `output_frames` that depend on the task's shared keyframes."""
    for frame in output_frames if task.shared_keyframes else ():
        if task.shared_keyframes & graph.get_ancestors(graph.get_required_keyframes(frame)):
            yield frame


def _split_into_chains(graph: KeyframeGraph, keyframes: set[int], chunk: int | None) -> list[list[int]]:
    # The last chain has no anchor to bridge to. It is split at the same offset, or it would delay its stage.
    unbounded, chains, dependency_count = replace(graph, frame_count=sys.maxsize), list[list[int]](), 0
    for keyframe in sorted(keyframes):
        previous_count, dependency_count = dependency_count, len(unbounded.get_dependencies(keyframe))
        if not dependency_count or dependency_count > max(previous_count, 1):
            chains.append([])
        chains[-1].append(keyframe)
    size = -(-chunk // graph.spacing) if chunk else None
    return [part for chain in chains for part in _split_into_chunks(chain, size or len(chain))]


def _split_into_chunks(items: list[int], size: int) -> list[list[int]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _merge_adjacent_tasks(stages: list[list[Task]], size: int) -> list[list[Task]]:
    """Merge adjacent tasks of each stage, up to `size` keyframes per task."""
    merged_tasks: dict[Task, Task] = {}
    merged_stages: list[list[Task]] = [[] for _ in stages]
    for merged_stage, tasks in zip(merged_stages, stages, strict=True):
        for task in tasks:
            fits = merged_stage and len(merged_stage[-1].keyframes) + len(task.keyframes) <= size
            if not (fits and task.keyframes):
                merged_stage.append(Task(task.stage))
            merged_tasks[task] = merged = merged_stage[-1]
            merged.keyframes += task.keyframes
            merged.frames = sorted(merged.frames + task.frames)
            merged.shared_keyframes |= task.shared_keyframes
            merged.dependencies |= {merged_tasks[other] for other in task.dependencies}
    return merged_stages
