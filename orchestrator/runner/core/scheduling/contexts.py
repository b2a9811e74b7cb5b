"""When a group on GPUs should have another worker.

The driver makes and destroys contexts one at a time, so each CUDA process makes the whole run
longer, whether it is a worker or a test's child. The figures were tuned in the simulator, on
`recorded_gpu_run` of tests/support/scenarios.py.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.runner.core.cell import CellRun
from orchestrator.runner.core.scheduling.outlook import Outlook
from orchestrator.runner.core.scheduling.queue import GroupQueue
from orchestrator.runner.core.worker import Worker

FEWER_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
_FIRST_TEST_WAITS_SECONDS = 0.5  # at most, for each worker on a GPU
_ABOUT_AS_LONG = 0.7


class _Costs(NamedTuple):
    """What contexts cost, and the numbers of workers that follow from it."""

    seconds: float  # to make one and destroy it, and what it slows the others in between
    full_driver: int  # workers that keep the driver busy, if their tests spawn CUDA processes
    least_head_start: int


_USUAL = _Costs(0.9, 6, 2)
_WITH_FEWER_QUEUES = _Costs(0.55, 8, 3)


def has_fewer_queues(run: CellRun, queue: GroupQueue) -> bool:
    return FEWER_QUEUES in queue.group.env or FEWER_QUEUES in run.plan.inherited_variables


def _costs(group: Outlook) -> _Costs:
    return _WITH_FEWER_QUEUES if has_fewer_queues(group.run, group.queue) else _USUAL


def note_waits(workers: Mapping[GroupQueue, Sequence[Worker]]) -> None:
    """A worker's first test may wait for the contexts of all the others."""
    on_gpus = {queue: len(own) for queue, own in workers.items() if queue.group.gpus}
    wait = _FIRST_TEST_WAITS_SECONDS * sum(on_gpus.values())
    for queue in on_gpus:
        queue.timing.note_context_wait(wait)


def deserves_a_head_start(group: Outlook) -> bool:
    """It takes seconds to learn that a GPU group is slow, so it gets a worker for each file."""
    if not (group.queue.group.gpus and group.queue.expects_untimed_work):
        return False
    files = sum(group.run.plan.paths_on_disk.get(entry, 0) for entry in group.queue.group.paths)
    costs = _costs(group)
    return group.staying < min(max(files, costs.least_head_start), costs.full_driver)


def repays_one_more(group: Outlook, on_gpus: Sequence[Outlook]) -> bool:
    """Whether one more worker shortens the whole run by more than its context lengthens it."""
    if _is_too_early_to_tell(group, on_gpus) or _waits_for_the_driver(group, on_gpus):
        return False
    as_long = _ABOUT_AS_LONG * group.seconds_each
    if group.seconds_each < _ABOUT_AS_LONG * max(one.seconds_each for one in on_gpus):
        return False
    # The groups that take as long must grow by the same factor, or the run ends no sooner.
    rivals = [one for one in on_gpus if one.seconds_each >= as_long or _may_be_long(one)]
    contexts = sum(one.staying for one in rivals) / group.staying
    left_once_it_is_up = group.seconds_each - group.queue.timing.start_seconds
    return left_once_it_is_up / (group.staying + 1) > contexts * _costs(group).seconds


def _may_be_long(group: Outlook) -> bool:
    """The first group to prove slow must not take the room of those with no result yet."""
    return group.queue.has_work and not group.queue.timing.has_results


def _is_too_early_to_tell(group: Outlook, on_gpus: Sequence[Outlook]) -> bool:
    # With no timings, one test that waited for the driver could pass for all of them.
    ready = group.staying - group.starting
    if not group.queue.timing.past and group.starting >= 2 * ready:
        return True
    return any(one.is_about_to_grow for one in on_gpus if one.run is group.run and one is not group)


def _waits_for_the_driver(group: Outlook, on_gpus: Sequence[Outlook]) -> bool:
    """Tests that queue for their children's contexts look slow, and more workers add to that."""
    each, costs = group.queue.timing.parent_seconds(), _costs(group)
    parents = sum(one.staying for one in on_gpus if one.queue.timing.parent_seconds() is not None)
    return each is not None and parents >= costs.full_driver and each < parents * costs.seconds
