"""Work that takes too long for one request."""

import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from openvocab.apis.demo.messages import ExportedFile, JobState, LearnedExample

_ONE_AT_A_TIME = threading.Lock()  # each job loads a copy of the model


class Job:
    """Runs in a thread that does not keep the process from ending.

    work: is given this job.
    parent: where its `folder` is made.
    explain: turns a failure into a sentence for the page.
    """

    def __init__(
        self,
        work: Callable[["Job"], LearnedExample | ExportedFile],
        parent: Path,
        explain: Callable[[Exception], str],
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self._state, self._start, self._is_discarded = JobState(), time.monotonic(), False
        threading.Thread(target=self._run, args=(work, explain), daemon=True).start()

    def _run(self, work: Callable[["Job"], LearnedExample | ExportedFile], explain: Callable[[Exception], str]) -> None:
        with _ONE_AT_A_TIME:
            self._state.is_waiting, self._start = False, time.monotonic()
            try:
                self._state.result = None if self._is_discarded else work(self)
            except Exception as error:
                self._state.error = explain(error)
        if self._is_discarded:  # it may have written more since
            self.discard()

    def state(self) -> JobState:
        """Tell how far it has come."""
        return replace(self._state, seconds=round(time.monotonic() - self._start))

    def report(self, progress: float) -> None:
        """Note the share of the work that is done."""
        self._state.progress = progress

    def discard(self) -> None:
        """Remove its files. If it has not started, it never will."""
        self._is_discarded = True
        shutil.rmtree(self.folder, ignore_errors=True)
