import sysconfig

import pytest
import torch

import orchestrator
from orchestrator import InputError, compat
from orchestrator.planning import preflight
from orchestrator.planning.gpus import Gpu
from tests.support.runs import toy


@pytest.fixture
def refusal(monkeypatch):
    """Of a card, by a build for CUDA 13 whose trial kernel fails unless `works`."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(compat, "cuda_architectures", lambda: [(7, 5), (8, 0), (8, 6), (9, 0), (10, 0)])

    def of(driver, capability, works=False):
        monkeypatch.setattr(preflight, "_ONE_KERNEL", f"assert {works}")
        try:
            preflight.check_torch_suits([Gpu("0", "GPU-0", "Card", driver, capability)])
        except InputError as error:
            return str(error)

    return of


@pytest.mark.parametrize(
    ("driver", "capability", "words"),
    [
        ("535.104.05", "8.0", ["driver 580", "535.104.05", "cu126"]),
        ("", "", ["driver 580", "older"]),
        ("580.65.06", "7.0", ["7.5 to 10.0", "is 7.0", "cu126"]),
        ("580.65.06", "12.0", ["is 12.0", "a newer CUDA"]),
    ],
)
def test_a_driver_or_card_that_does_not_suit_is_refused_with_the_build_that_does(refusal, driver, capability, words):
    assert all(word in refusal(driver, capability) for word in words)


def test_a_card_that_works_is_not_refused_for_its_versions(refusal):
    assert refusal("580.65.06", "8.9") is None  # an L4 runs the kernels for 8.6
    assert refusal("535.104.05", "8.0", works=True) is None  # as with NVIDIA's forward-compatible libraries


@pytest.mark.parametrize("call", [orchestrator.run, orchestrator.tune])
def test_compiling_without_a_compiler_is_refused_before_training(tmp_path, monkeypatch, call):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match=r"training\.compile: .* lacks a C\+\+ compiler \(no-such-compiler"):
        call(toy("Sentences", tmp_path, {"validation": 5}, training={"compile": True}), in_process=True)
    assert not (tmp_path / "plan.json").exists()


def test_a_plan_warns_of_what_a_run_would_refuse(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (warning,) = orchestrator.plan(toy("Sentences", tmp_path, training={"compile": True})).warnings
    assert "no-such-compiler" in warning


def test_a_gpu_needs_a_c_compiler_and_pythons_headers(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    assert all(word in preflight.missing_for_compile("cuda") for word in ("gcc or clang", "python3-dev"))
