"""v2-S from a decoded frame to boxes, beside Ultralytics."""

from functools import partial

from benchmarks import rivals
from benchmarks.timing import median_times, report
from openvocab import Detector

_TARGETS = {80: 3, 1203: 4}  # by the number of prompts


def time_prediction(setup):
    image, model = rivals.scene(), setup.folder / "s.safetensors"
    rounds, warm_up = (1, 0) if setup.small else (500, 20)
    options = {"device": setup.device, "precision": setup.precision, "engine": "torch"}
    for count, target in _TARGETS.items():
        text = {"type": "HashTextEncoder", "dim": 512}
        peer = rivals.peer("s", rivals.save_ours(model, "s", rivals.PROMPTS[:count], image, text=text), image)
        ours = {"cuda_graphs=False": partial(Detector(model, **options), image)}
        if setup.on_gpu:
            ours["cuda_graphs=True"] = partial(Detector(model, cuda_graphs=True, **options), image)

        def peer_boxes(peer=peer):
            """On the host, as ours are."""
            device = "0" if setup.on_gpu else "cpu"
            return peer.predict(image, verbose=False, half=setup.on_gpu, device=device)[0].boxes.cpu()

        calls = ours | {"Ultralytics": peer_boxes}
        print(f"Boxes with {count} prompts:", {name: len(call()) for name, call in calls.items()})
        times = median_times(calls, rounds, warm_up, pause=0)  # an idle GPU lowers its clock
        for name in ours:
            report(f"A frame with {count} prompts, {name}", times[name], times["Ultralytics"], target)
