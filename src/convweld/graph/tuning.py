"""The tasks of a schedule that can be tuned."""

from convweld.graph.prepared import Prepared
from convweld.ops.conv import passes as conv_passes
from convweld.ops.conv import tuning as conv_tuning
from convweld.ops.conv.problem import is_stem
from convweld.ops.depthwise import passes as depthwise_passes
from convweld.ops.depthwise import tuning as depthwise_tuning
from convweld.ops.gram import passes as gram_passes
from convweld.runtime.execute import stage_of
from convweld.runtime.schedule import Task
from convweld.runtime.tuner import Trial


def _trials(task: Task, requested_backend: str | None) -> list[Trial]:
    if (task.op, task.stage) == (gram_passes.OP, "weight_gradient"):  # its products are a convolution's
        return [] if task.problem.is_smooth else conv_tuning.trials(task.problem.conv, task.stage)
    if task.op == conv_passes.OP and task.stage in conv_passes.STAGES:
        # Whether the input needs a gradient may differ when the model is next run. Images seldom do.
        others = ["data_gradient"] if task.stage == "weight_gradient" and not is_stem(task.problem) else []
        return [trial for stage in (*others, task.stage) for trial in conv_tuning.trials(task.problem, stage)]
    if task.op == depthwise_passes.OP:
        is_ours = stage_of(task.op, task.stage, task.problem, requested_backend).call.backend == "triton"
        return depthwise_tuning.trials(task.problem, [task.stage]) if is_ours else []
    return []


def trials(prepared: Prepared) -> list[Trial]:
    schedule = prepared.schedule
    with_data_gradient = {task.node for task in schedule.backward if task.stage == "data_gradient"}
    found = []
    for task in (*schedule.forward, *schedule.backward):
        of_task = _trials(task, prepared.problem.modes.requested_backend)
        found += of_task[-1:] if task.node in with_data_gradient else of_task
    return found
