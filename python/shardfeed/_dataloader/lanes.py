"""Where a `DataLoader`'s lanes are: in its saved state, and from one epoch to the next.

A lane is how many batches it has given, whether it has ended, and its checkpoint. That is how many
batches lie before it, and a worker's snapshot (see `_worker/lanes.py`).
"""

import pickle
from collections.abc import Iterable
from typing import Any

from shardfeed._native import Bookmark


def at_start(count: int) -> Bookmark:
    return Bookmark(0, [(0, False, None)] * count)


def from_saved(turn: int, saved: Iterable[Any]) -> Bookmark:
    return Bookmark(
        turn,
        [
            (batches, ended, point and (point[0], pickle.dumps(point[1])))
            for batches, ended, point in saved
        ],
    )


def to_saved(bookmark: Bookmark) -> list[list[Any]]:
    return [
        [batches, ended, point and [point[0], pickle.loads(point[1])]]
        for batches, ended, point in bookmark.lanes()
    ]


def for_keys(bookmark: Bookmark, step: int) -> Bookmark:
    """For a map-style dataset, from this step on. Only the workers' generators matter."""
    lanes = [(0, False, point and (0, point[1])) for _, _, point in bookmark.lanes()]
    return Bookmark(step % max(len(lanes), 1), lanes)


def for_next_epoch(bookmark: Bookmark) -> Bookmark:
    """For an iterable dataset in persistent workers, which go on from the last epoch."""
    lasts: list[Any] = [pickle.loads(point[1]) if point else {} for _, _, point in bookmark.lanes()]
    # A lane that was left unfinished has run ahead by an amount that depends on timing. Then all
    # are seeded anew, since generators that were equal in all lanes must stay so.
    is_exact = all(last.get("final") for last in lasts)
    starts = (
        {
            "carried": True,
            "generators": last["generators"] if is_exact else None,
            "attributes": last.get("next_attributes", last.get("attributes")),
        }
        for last in lasts
    )
    return Bookmark(0, [(0, False, (0, pickle.dumps(start))) for start in starts])


def with_shared_seed(bookmark: Bookmark, seed: int) -> Bookmark:
    """For an `IterDataPipe` in persistent workers, at the start of a later epoch."""
    starts = (pickle.loads(point[1]) for _, _, point in bookmark.lanes() if point)
    seeded = (pickle.dumps({**start, "shared_seed": seed}) for start in starts)
    return Bookmark(0, [(0, False, (0, start)) for start in seeded])


def gives_the_same_items(bookmark: Bookmark) -> bool:
    """Whether several lanes go on, and the first to give a batch has not asked which it is."""
    lanes = bookmark.lanes()
    points = [point for batches, _, point in lanes if batches and point]
    going_on = sum(not ended for _, ended, _ in lanes)
    return going_on > 1 and bool(points) and not pickle.loads(points[0][1])["splits"]
