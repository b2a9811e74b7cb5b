"""When a group on GPUs should have another worker.

The driver makes and destroys contexts one at a time, so each CUDA process makes the whole run
longer, whether it is a worker or a test's child. The figures were tuned in the simulator, on
`recorded_gpu_run` of tests/support/scenarios.py.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.runner.core.scheduling.outlook import Outlook

_FIRST_TEST_WAITS_SECONDS = 0.5  # at most, for each worker on a GPU
_ABOUT_AS_LONG = 0.7


class _Costs(NamedTuple):
    """What contexts cost, and the numbers of workers that follow from it."""

    seconds: float  # to make one and destroy it, and what it slows the others in between
    full_driver: int  # workers that keep the driver busy, if their tests spawn CUDA processes
    least_head_start: int


_USUAL = _Costs(0.9, 6, 2)
_WITH_FEWER_QUEUES = _Costs(0.55, 8, 3)


def _costs(group: Outlook) -> _Costs:
    return _WITH_FEWER_QUEUES if group.queue.has_fewer_queues else _USUAL


def first_test_wait(groups: Sequence[Outlook]) -> float:
    """How long a worker's first test may wait for the contexts of all the others."""
    workers = sum(group.workers for group in groups if group.queue.group.gpus)
    return _FIRST_TEST_WAITS_SECONDS * workers


def deserves_a_head_start(group: Outlook) -> bool:
    """Whether an untimed GPU group lacks its worker for each file. Timing it takes seconds."""
    if not (group.queue.group.gpus and group.queue.expects_untimed_work):
        return False
    costs = _costs(group)
    return group.staying < min(max(group.queue.files, costs.least_head_start), costs.full_driver)


def repays_one_more(group: Outlook, on_gpus: Sequence[Outlook]) -> bool:
    """Whether one more worker shortens the whole run by more than its context lengthens it."""
    if _is_too_early_to_tell(group, on_gpus) or _waits_for_the_driver(group, on_gpus):
        return False
    as_long = _ABOUT_AS_LONG * group.seconds_each
    if group.seconds_each < _ABOUT_AS_LONG * max(peer.seconds_each for peer in on_gpus):
        return False
    # The groups that take as long must grow by the same factor, or the run ends no sooner.
    rivals = [peer for peer in on_gpus if peer.seconds_each >= as_long or _may_be_long(peer)]
    contexts = sum(peer.staying for peer in rivals) / group.staying
    left_once_it_is_up = group.seconds_each - group.queue.timing.start_seconds
    return left_once_it_is_up / (group.staying + 1) > contexts * _costs(group).seconds


def _may_be_long(group: Outlook) -> bool:
    """Whether a group has no result yet. The first to prove slow must leave it room."""
    return group.queue.has_work and not group.queue.timing.has_results


def _is_too_early_to_tell(group: Outlook, on_gpus: Sequence[Outlook]) -> bool:
    # With no timings, one test that waited for the driver could pass for all of them.
    ready = group.staying - group.starting
    if not group.queue.timing.past and group.starting >= 2 * ready:
        return True
    return any(
        peer.is_about_to_grow for peer in on_gpus if peer.cell == group.cell and peer is not group
    )


def _waits_for_the_driver(group: Outlook, on_gpus: Sequence[Outlook]) -> bool:
    """Whether its tests only look slow, as they queue for their children's contexts."""
    each, costs = group.queue.timing.parent_seconds(), _costs(group)
    parents = sum(
        peer.staying for peer in on_gpus if peer.queue.timing.parent_seconds() is not None
    )
    return each is not None and parents >= costs.full_driver and each < parents * costs.seconds
