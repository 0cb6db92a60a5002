"""Sharing the images among the processes of a launcher."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from mmengine.dist import get_dist_info
from tqdm import tqdm

from openvocab.engine.launch import find_launcher, join_job, leave_job, wait_for_ranks

Item = TypeVar("Item")


class Rank:
    """This process's part in a job. Making one joins the others, and chooses its `device`."""

    def __init__(self) -> None:
        self.device = join_job(find_launcher(), backend="gloo")  # the ranks only wait for each other
        self.number, self.world_size = get_dist_info()

    def share(self, items: Iterable[Item]) -> Iterator[Item]:
        """Give the items that this rank works on. All ranks must pass the same ones."""
        return islice(items, self.number, None, self.world_size)

    def batches(self, items: Iterable[Item], total: int | None = None) -> Iterator[list[Item]]:
        """Group the items for the device, and show the first rank's progress towards `total`."""
        progress = iter(tqdm(items, "Labelling", total, unit=" images", delay=2, disable=self.number > 0 or None))
        while batch := list(islice(progress, 16 if self.device.type == "cuda" else 4)):
            yield batch

    def finish(self) -> bool:
        """Wait for the others and leave the job. Tells whether this is the rank that writes the result."""
        wait_for_ranks()
        leave_job()
        return self.number == 0
