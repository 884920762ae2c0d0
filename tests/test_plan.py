"""The structure of task plans. Nothing is solved."""

from hypothesis import given, settings
from hypothesis import strategies as st

from vfx_stylize.caches.sequence import format_frames, parse_frames
from vfx_stylize.pipeline.tasks import plan_tasks
from vfx_stylize.temporal.keyframes import BSplineKeyframeGraph, IndependentKeyframeGraph, KeyframeGraph


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.sampled_from([(KeyframeGraph, 0), (BSplineKeyframeGraph, 0), (BSplineKeyframeGraph, 1)]),
    st.integers(2, 90),
    st.integers(1, 8),
    st.sampled_from([0, 0.5, 2.5, 8]),
    st.none() | st.integers(1, 50),
    st.data(),
)
def test_tasks_partition_the_work_and_depend_on_their_inputs(kind, frame_count, spacing, smoothing, chunk, data):
    graph = kind[0](frame_count, spacing, smoothing, frame_radius=kind[1])
    output_frames = sorted(
        data.draw(st.just(range(frame_count)) | st.sets(st.integers(0, frame_count - 1), min_size=1))
    )
    stages = plan_tasks(graph, output_frames, chunk)
    tasks = [task for stage in stages for task in stage]
    assert sorted(frame for task in tasks for frame in task.frames) == output_frames
    required = graph.get_ancestors(
        keyframe for frame in output_frames for keyframe in graph.get_required_keyframes(frame)
    )
    assert sorted(keyframe for task in tasks for keyframe in task.keyframes) == sorted(required)
    earlier_tasks = set()
    for stage in stages:
        for task in stage:
            assert task.dependencies <= earlier_tasks
            assert task.frames or task.shared_keyframes
            loaded = {k for frame in task.frames for k in graph.get_required_keyframes(frame)}
            loaded |= {k for keyframe in task.keyframes for k in graph.get_dependencies(keyframe)}
            shared = {keyframe for other in task.dependencies for keyframe in other.shared_keyframes}
            assert loaded <= {*task.keyframes, *shared}
        earlier_tasks |= set(stage)


def test_long_shot_has_two_stages_and_a_critical_path_of_16_keyframes():
    stages = plan_tasks(KeyframeGraph(240, 1, 0.5), range(240), None)
    assert [len(stage) for stage in stages] == [15, 15]
    assert sum(max(len(task.keyframes) for task in stage) for stage in stages) == 16


def test_chunk_splits_and_merges_tasks():
    graph = KeyframeGraph(240, 1, 0.5)
    for chunk, longest in ((2, 2), (30, 30)):
        assert max(len(task.keyframes) for stage in plan_tasks(graph, range(240), chunk) for task in stage) == longest


def test_network_frames_have_no_dependencies():
    (tasks,) = plan_tasks(IndependentKeyframeGraph(40, 1, 1), range(40), 10)
    assert [task.frames for task in tasks] == [list(range(first, first + 10)) for first in (0, 10, 20, 30)]


@settings(derandomize=True, deadline=None)  # The first example imports fileseq.
@given(st.sets(st.integers(-30, 30), min_size=1))
def test_frame_range_round_trips(frames):
    assert parse_frames(format_frames(frames)) == sorted(frames)
