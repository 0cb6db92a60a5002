"""Jobs of several ranks, and jobs that are killed."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from openvocab.engine import jobs
from openvocab.engine.launch import find_launcher
from openvocab.models.loading import load_model
from tests.builders import edadet_config, write_config
from tests.shared import ROOT

ENVIRONMENT = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}


def witnessed(folder, shapes, **hook):
    folder.mkdir(exist_ok=True)
    imports = "custom_imports = dict(imports=['tests.builders', 'tests.openvocab.engine.hooks'])"
    return write_config(
        folder, shapes, f"{imports}\ncustom_hooks = [*_base_.custom_hooks, dict(type='Witness', **{hook})]"
    )


def start(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=ROOT, env=os.environ | ENVIRONMENT | variables, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    errors = process.communicate(timeout=400)[1]
    return process.returncode, errors


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def torchrun(port, *options):
    return ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", port, *options]


def test_two_nodes_with_separate_folders_take_the_steps_of_one_rank(tmp_path, shapes):
    config, port = witnessed(tmp_path, shapes, frozen_norms=True), free_port()
    # Adam would turn rounding errors in tiny gradients into whole steps.
    options = ["optim_wrapper.optimizer.type=SGD", "optim_wrapper.max_grad_norm=1e9", "optim_wrapper.optimizer.lr=1e-4"]
    nodes = [
        start(*torchrun(port, "--nnodes", 2, "--node-rank", node), "tools/train.py", config,
              "--work-dir", tmp_path / f"node{node}", "--cfg-options", *options)
        for node in range(2)
    ]  # fmt: skip
    runner = jobs.build_runner(jobs.read_config(config, options), tmp_path / "alone")
    initial = {name: parameter.detach().clone() for name, parameter in runner.detector.named_parameters()}
    runner.train()
    for status, errors in map(finish, nodes):
        assert status == 0, errors

    first, second = (torch.load(tmp_path / f"node{rank}/rank{rank}.pt") for rank in range(2))
    assert sorted(first["rows"] + second["rows"]) == list(range(9))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    alone, together = (
        torch.cat([(weights[name] - initial[name]).flatten() for name in initial])
        for weights in (dict(runner.detector.named_parameters()), first["weights"])
    )
    assert (alone - together).norm() < 1e-3 * alone.norm()


def test_sync_batch_norm_gives_the_whole_batchs_gradient_under_ddp_compile_and_cuda_graphs():
    status, errors = finish(start(*torchrun(free_port(), "--nproc-per-node", 2), "tests/openvocab/engine/two_ranks.py"))
    assert status == 0, errors


def test_slurm_tasks_give_the_metrics_of_one_rank(tmp_path, shapes, model_file):
    config, port = write_config(tmp_path, shapes), free_port()
    options = ["model.input_size=128", "model.masks=True", "test_evaluator.results_file={}"]
    job = {"SLURM_STEP_NUM_TASKS": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    tasks = [
        start("tools/test.py", config, model_file, "--work-dir", tmp_path / f"task{rank}", "--cfg-options",
              *(option.format(tmp_path / "two.json") for option in options), **job, SLURM_PROCID=str(rank))
        for rank in range(2)
    ]  # fmt: skip
    own = [option.format(tmp_path / "one.json") for option in options]
    expected = jobs.test(jobs.read_config(config, own), model_file, tmp_path / "alone")
    for status, errors in map(finish, tasks):
        assert status == 0, errors
    assert json.loads((tmp_path / "task0/metrics.json").read_text()) == pytest.approx(expected, abs=1e-6)
    one, two = (json.loads((tmp_path / name).read_text()) for name in ("one.json", "two.json"))
    assert [each["image_id"] for each in one] == [each["image_id"] for each in two]
    assert [each["score"] for each in one] == pytest.approx([each["score"] for each in two], abs=1e-4)


def test_the_job_fails_when_a_rank_dies(tmp_path, shapes):
    """Without torchrun's agent, which would end the survivor itself."""
    config = witnessed(tmp_path, shapes, signal_name="SIGKILL", step=2, rank=1)
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    options = ["--work-dir", tmp_path, "--cfg-options", "train_dataloader.num_workers=1"]
    ranks = [start("tools/train.py", config, *options, **job, RANK=str(rank)) for rank in range(2)]
    assert [finish(rank)[0] for rank in ranks] == [1, -9]


def test_a_killed_run_resumes_to_the_same_weights(tmp_path, shapes, cli):
    work, options = tmp_path / "work", ["--cfg-options", "train_cfg.max_epochs=3", "train_dataloader.num_workers=2"]

    def arguments(folder=work, **hook):
        return witnessed(tmp_path, shapes, **hook), "--work-dir", folder, "--resume", *options

    def run(**hook):
        return finish(start("tools/train.py", *arguments(**hook)))

    assert run(signal_name="SIGTERM", step=8)[0] == 143  # in the last epoch with mosaic
    assert run(signal_name="SIGKILL", step=11, while_saving=True)[0] == -9
    assert sorted(path.name for path in work.glob("[ei]*.pth")) == [
        "epoch_1.pth",
        "iter_10.pth",
    ]  # the signal is read a step late
    for folder in (work, tmp_path / "left alone"):
        status, _, errors = cli("train", *arguments(folder))
        assert status == 0, errors
    resumed, whole = (load_model(folder / "model.safetensors").state for folder in (work, tmp_path / "left alone"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_no_rank_ends_before_the_first_has_saved_after_sigterm(tmp_path, shapes):
    """A launcher would then kill rank 0."""
    config = witnessed(tmp_path, shapes, signal_name="SIGTERM", step=1, rank=1, seconds_to_save=2)
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [start("tools/train.py", config, "--work-dir", tmp_path, **job, RANK=str(rank)) for rank in range(2)]
    assert finish(ranks[1])[0] == 143
    assert [path.name for path in tmp_path.glob("iter_*.pth")] == ["iter_3.pth"]
    assert finish(ranks[0])[0] == 143


def test_edadet_trains_under_torchrun_and_resumes(tmp_path, shapes):
    model = edadet_config(masks=True, input_size=64, _delete_=True)
    config = witnessed(tmp_path, shapes)
    config.write_text(f"{config.read_text()}\nmodel, default_scope = {model!r}, 'mmdet'")
    jobs.train(jobs.read_config(config, ["train_cfg.max_epochs=1"]), tmp_path)
    assert "_base_" in config.read_text()  # the work folder's copy of the config has not replaced it
    ranks = torchrun(free_port(), "--nproc-per-node", 2)
    status, errors = finish(start(*ranks, "tools/train.py", config, "--work-dir", tmp_path, "--resume"))
    assert status == 0, errors
    first, second = (torch.load(tmp_path / f"rank{rank}.pt")["weights"] for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.load(tmp_path / "epoch_2.pth")["meta"]["iter"] == 12


def test_a_slurm_allocation_without_srun_is_one_process(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert find_launcher() == "none"
