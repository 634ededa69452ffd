"""Telling a worker's own exception, which a retry would only repeat, from the loss of a peer."""

import re
import signal
import socket
import traceback

import torch

from orchestrator.engine.heartbeat import Heartbeat
from orchestrator.engine.memory import is_out_of_memory
from orchestrator.engine.probe import LONE_EXAMPLE
from orchestrator.errors import Failure, InputError, TrainingError
from orchestrator.launch.stalls import from_the_tasks_code

_PEER_LOST = re.compile(r"gloo/transport|Connection (closed|reset) by peer")
_OFF_THE_MAIN_THREAD = "signal only works in main thread"
# By the words in torch's error.
_ADVICE = {
    LONE_EXAMPLE: "BatchNorm got a micro-batch of one example. Choose a training.micro_batch_size and global batch "
    "that leave no single example over, in an epoch's last batch too.",
    "mark a variable ready only once": "If the model uses activation checkpointing, pass use_reentrant=False.",
    "to be on the same device": "Only the model and the tensors in a batch's lists, dicts and dataclasses are moved to "
    "the GPU. Make any other tensor a buffer of the model, or move it with .to(device) in loss().",
    "re-initialize CUDA in forked": "A loader process cannot use the GPU. Keep the data on the CPU, or set "
    "training.loader_processes to 0.",
    "double backward": "A loss that takes gradients itself cannot be compiled. Set training.compile to false.",
}


def is_lost_peer(error: BaseException) -> bool:
    is_from_gloo = type(error) is RuntimeError and _PEER_LOST.search(str(error)) is not None
    return (is_from_gloo or isinstance(error, torch.distributed.DistError)) and not is_out_of_memory(error)


def is_lost_loader(error: BaseException) -> bool:
    return type(error) is RuntimeError and str(error).startswith("DataLoader worker (pid")


def describe_failure(error: BaseException, rank: int, heartbeat: Heartbeat) -> Failure:
    """The error as text, with a traceback from the task's code and advice where we have some."""
    for cause in filter(None, (error, error.__cause__)):  # an error in the task's import arrives as a cause
        if isinstance(cause, ValueError) and str(cause).startswith(_OFF_THE_MAIN_THREAD):
            return _refuse_signal_handler(traceback.extract_tb(cause.__traceback__))
    if isinstance(error, InputError):
        return InputError(str(error), key=error.key)
    if isinstance(error, TrainingError):
        return TrainingError(str(error))
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = from_the_tasks_code(report.stack)
    text = f"Rank {rank} on {socket.gethostname()} failed.\n{''.join(report.format()).rstrip()}"
    if is_out_of_memory(error) and not heartbeat.ended_on_a_batch:
        text += (
            "\nIt was not working on a batch, so a smaller one would not help. The plan command says what the "
            "model needs. Make it or the datasets smaller, shard it over more workers, or use a larger device."
        )
    elif is_out_of_memory(error):
        text += (
            "\nA smaller training.micro_batch_size or evaluation.batch_size needs less memory, and keeps the "
            "global batch and schedule. Left at auto, they shrink by themselves, down to one example, but not in a "
            "reproducible run: set them, and add --restart."
        )
    return TrainingError("\n".join([text, *(advice for words, advice in _ADVICE.items() if words in str(error))]))


def _refuse_signal_handler(stack: list[traceback.FrameSummary]) -> InputError:
    caller = next(frame for frame in reversed(stack) if frame.filename != signal.__file__)
    return InputError(
        f"{caller.filename}:{caller.lineno}: Python sets a signal handler only in the main thread, and Ray's workers "
        "train in another. Use --in-process, or set it only if threading.current_thread() is threading.main_thread()."
    )
