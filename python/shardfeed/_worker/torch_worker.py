"""A worker of a `DataLoader`: it sets itself up as torch's workers do."""

import pickle
import random
import traceback
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, MapDataPipe, default_collate, graph_settings
from torch.utils.data._utils import collate, worker

from shardfeed._raised import Raised
from shardfeed._recipe import Child, TorchRecipe
from shardfeed._worker.attributes import ChangedAttributes
from shardfeed._worker.built import Built, Entered, Snapshot
from shardfeed._worker.seeding import Seeder


class TorchBuilt(Built):
    like_torch = True

    def __init__(self, recipe: TorchRecipe, seeder: Seeder) -> None:
        handlers = collate.default_collate_fn_map.values()
        untaught = all(handler.__module__ in (collate.__name__, __name__) for handler in handlers)
        native = recipe.collate_fn is default_collate and untaught
        if collate.default_collate_fn_map[torch.Tensor] is collate.collate_tensor_fn:
            collate.default_collate_fn_map[torch.Tensor] = _stack
        super().__init__(recipe.dataset, None if native else recipe.collate_fn, None, seeder, True)
        self._recipe = recipe
        self._index = 0
        self._epoch = 0
        # The generators as its first lane found them.
        self._first_states: list[list[Any]] | None = None
        self._changed: ChangedAttributes | None = None
        # What each snapshot of this epoch holds besides.
        self._extra: dict[str, Any] = {}
        if recipe.in_lanes:
            self.seed = None

    def _measure(self) -> None:
        """The sampler decides the keys, so the dataset needs no length."""

    def child(self, index: int) -> Child | None:
        return self._recipe.children[index]

    def start_worker(self, index: int) -> None:
        if name_thread := getattr(torch.multiprocessing, "_set_thread_name", None):
            name_thread("pt_data_worker")
        self._index = index
        self._info.publish(index, self._recipe.num_workers, self._recipe.base_seed + index)

    def set_epoch(self, epoch: int, seed: int) -> None:
        self._epoch = epoch

    def _seed_pipe(self, seed: int | None) -> None:
        if seed is not None:
            graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(seed))

    def enter_lane(self, index: int, count: int, start: tuple[bytes, bool] | None) -> Entered:
        snapshot = pickle.loads(start[0]) if start else {}
        attributes, warning = snapshot.get("attributes") or {}, None
        if self._first_states is None:
            self._initialize(self._recipe, index)
            self._first_states = self._seeder.states()
            if self._iterable and self._recipe.persistent:
                self._changed = ChangedAttributes(self.dataset)
                warning = self._changed.restore(attributes)
        self._extra = {"attributes": attributes} if attributes else {}
        if "shared_seed" in snapshot:
            self._extra["shared_seed"] = snapshot["shared_seed"]
            self._seed_pipe(snapshot["shared_seed"])
        # The lane starts, as an earlier epoch has left it.
        if "carried" in snapshot:
            self._seeder.restore(snapshot["generators"] or self._first_states)
            if snapshot["generators"] is None:
                self._seeder.reseed(self._epoch)
            snapshot = {}
        return Entered(self._lane.enter(snapshot), bool(snapshot), warning)

    def snapshot(self, batches: int) -> Snapshot | None:
        if (snapshot := self._lane.snapshot()) is None:
            return None
        # For the next epoch, in case the trainer leaves this one early.
        if self._changed is not None and "next_attributes" not in self._extra:
            self._extra["next_attributes"] = self._changed.save()
        return Snapshot(self._lane.can_go_back, pickle.dumps(snapshot | self._extra))

    def leave_lane(self) -> bytes | None:
        if self._changed is None:
            return None
        last = {"generators": self._seeder.states(), "next_attributes": self._changed.save()}
        return pickle.dumps({**last, "final": True, "splits": self._info.was_asked})

    def _initialize(self, recipe: TorchRecipe, index: int) -> None:
        random.seed(recipe.base_seed + index)
        torch.manual_seed(recipe.base_seed + index)
        np.random.seed(worker._generate_state(recipe.base_seed, index))  # type: ignore[no-untyped-call]
        self._seed_pipe(recipe.shared_seed)
        if isinstance(self.dataset, IterDataPipe | MapDataPipe):
            shards, own = (
                recipe.num_workers * recipe.world_size,
                index * recipe.world_size + recipe.rank,
            )
            graph_settings.apply_sharding(self.dataset, shards, own)
            self._info.was_asked = True
        if recipe.worker_init_fn is not None:
            recipe.worker_init_fn(index)

    def default_collate(self, samples: Any) -> Any:
        return default_collate(samples)

    def raised(self, error: Exception, culprit: tuple[int, bool] | None) -> Raised | None:
        """What to send in place of the batch, or None if the sample is to be skipped instead."""
        sample, skippable = culprit or (None, False)
        if skippable and self._recipe.skip:
            return None
        text = "".join(traceback.format_exception(error))
        return Raised.of(type(error), text, self._index, sample)


def _stack(batch: Any, *, collate_fn_map: Any = None) -> Any:
    """In a worker, torch stacks into /dev/shm. Our batches need no such help."""
    first = batch[0]
    if first.is_nested or first.layout != torch.strided:
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    return torch.stack(batch, 0, out=first.new_empty((len(batch), *first.shape)))
