"""`openvocab info`: the resolved config, its missing files, and the model's costs."""

from pathlib import Path
from pprint import pformat
from typing import Any, NamedTuple

import msgspec

from openvocab.apis.info.missing import missing_files
from openvocab.apis.info.speed import Costs, time_backend
from openvocab.apis.opening import export_file, open_backend
from openvocab.errors import UserError
from openvocab.files import write_json
from openvocab.outputs import SUMMARY, check_outputs


class Summary(NamedTuple):
    """What is known of a config or a model.

    config: as JSON values. A model's has only `model`, and an export's is what it records about itself.
    missing: the files and folders that the config names and that do not exist.
    """

    config: dict[str, Any]
    missing: list[str]
    costs: Costs

    @property
    def config_text(self) -> str:
        """The config as Python assignments."""
        return "\n".join(
            f"{key} = {pformat(value, width=100, compact=True, sort_dicts=False)}" for key, value in self.config.items()
        )


def summarise(subject: str, cfg_options: list[str] | None = None, out: Path | None = None) -> Summary:
    """Describe a config or a model. A config's data and weights need not exist.

    subject: a config, or any MODEL.
    cfg_options: KEY=VALUE texts that change a config.
    out: where to write the summary as JSON.
    """
    check_outputs((out, SUMMARY), inputs=[subject])
    if subject.endswith(".py"):
        summary = _summarise_config(subject, cfg_options)
    elif cfg_options:
        raise UserError(f"--cfg-options changes a config, and {subject} is a model. Leave it out, or name the config.")
    elif export_file(subject):
        summary = _summarise_export(subject)
    else:
        summary = _summarise_model(subject)
    if out:
        write_json(out, summary.costs._asdict() | {"missing": summary.missing, "config": summary.config})
    return summary


def _summarise_config(path: str, options: list[str] | None) -> Summary:
    from openvocab.engine.jobs import read_config

    config = read_config(path, options).to_dict()
    if not isinstance(config.get("model"), dict):
        raise UserError(f"The config {path} has no `model`. Name one that can be trained or tested.")
    return _measure(config)


def _summarise_model(model: str) -> Summary:
    from openvocab.models.loading import load_model

    return _measure({"model": load_model(model).config})


def _summarise_export(model: str) -> Summary:
    """Only its speed is measured, without PyTorch."""
    backend = open_backend(model)
    return Summary(_as_json(backend.info), [], time_backend(backend, "the export's default backend"))


def _measure(config: dict[str, Any]) -> Summary:
    from openvocab.apis.info.architecture import measure_architecture

    missing = missing_files(config)
    try:
        costs = measure_architecture(config["model"])
    except (UserError, OSError) as error:
        if not missing:
            raise
        costs = Costs(f"The model could not be measured: {error}")  # the list of missing files is still of use
    return Summary(_as_json(config), missing, costs)


def _as_json(config: object) -> dict[str, Any]:
    """A config may hold any Python object, such as a class."""
    return msgspec.json.decode(msgspec.json.encode(config, enc_hook=str))
