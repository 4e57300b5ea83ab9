"""Who takes part in a run, and the machine that it runs on."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from threadpoolctl import threadpool_limits

from lanewise.bench.clocks import clock_for
from lanewise.peers import FUSION_PEERS, PEERS, Choice
from lanewise.peers.base import Implementation, NotInstalled
from lanewise.runtime.selection import target_for, targets
from lanewise.system.machine import load_average, processor_name, usable_cpus

OURS = "lanewise"
_ON_CUDA = ("torch", "cupy")
# These peers copy and read an array without the overhead of a graph or a session.
_PLAIN = ("numpy", "torch", "cupy")


@dataclass(frozen=True)
class Contenders:
    choice: Choice
    subject: Implementation
    peers: list[Implementation]
    copiers: list[Implementation]
    """The implementations whose copies and reads set the floor."""
    absent: dict[str, str]
    """Why each peer that does not take part could not be loaded."""
    challengers: Sequence[Implementation] = ()
    """The user's implementations after the first. They are among the peers too."""

    @classmethod
    def load(
        cls,
        choice: Choice,
        versus: Sequence[str] | None,
        others: Sequence[Choice] = (),
        has_own_kernel: bool = True,
        fuses: bool = False,
    ) -> Contenders:
        """A peer named in `versus` must load. By default, all take part that can.

        `others` are further implementations of the user's, to be timed beside `choice`.
        `fuses` says whether any row is a fused function.
        """
        on_cuda = choice.device == "cuda"
        known = [OURS, *(_ON_CUDA if on_cuda else (name for name in PEERS if name != "cupy"))]
        known += FUSION_PEERS if choice.device == "cpu" and (fuses or versus) else ()
        for name in versus or ():
            if name not in known:
                raise ValueError(
                    f"--vs {name!r}: on {choice.device}, choose from {', '.join(known)}"
                )
        target = "cuda" if on_cuda else choice.target
        ours = Choice(target=target, threads=choice.threads, plans=choice.plans, tune=choice.tune)
        ours.load()  # This refuses a target that cannot run here, before any slow import.
        ours = replace(ours, arrays=_device_arrays(ours.device))
        if choice.impl is None and choice.arrays == "numpy":
            choice = replace(choice, arrays=ours.arrays)

        # Peers load before a user's module can start them with another number of threads.
        peers, absent = [], {}
        named = [choice.impl or OURS, *(other.impl for other in others)]
        if not has_own_kernel:
            known.remove(OURS)
        for name in dict.fromkeys(known if versus is None else versus):
            if name not in named:
                try:
                    peer = Choice(name, target=target, threads=choice.threads)
                    peers.append((ours if name == OURS else peer).load())
                except (NotInstalled, ValueError) as error:
                    if versus is not None:
                        raise
                    absent[name] = str(error)
        clock_for(_device_arrays(choice.device))  # It takes hold of its timers first, too.
        subject, *challengers = (each.load() for each in (choice, *others))
        for each in (subject, *challengers):
            if each.device != ours.device:
                raise ValueError(f"{each.name} runs on {each.device}, not on {ours.device}")
        peers = [*challengers, *peers]
        if not has_own_kernel:
            # NumPy has no setting for the threads of its matrix products.
            threadpool_limits(choice.threads, "blas")

        plain = {
            peer.name: peer for peer in (Choice("numpy").load(), *peers) if peer.name in _PLAIN
        }
        copiers = [replace(ours, plans=True, tune=False).load(), *plain.values()]
        copiers = [copier for copier in copiers if copier.device == subject.device]
        return cls(choice, subject, peers, copiers, absent, challengers)

    def context(self) -> dict[str, Any]:
        """What a reader needs to know to repeat the run."""
        machine: dict[str, Any] = {
            "cpu": processor_name(),
            "num_cpus": usable_cpus(),
        }
        if self.choice.device == "cuda":
            machine["gpu"] = _gpu_name(_device_arrays("cuda"))
        if self.choice.target == "avx2" and "avx512" in targets():
            everyone = (self.subject, *self.peers)
            machine["beyond_avx2"] = {
                each.name: each.beyond_avx2 for each in everyone if each.beyond_avx2
            }
        return machine | {
            "subject": self.subject.name,
            "target": self.choice.target or target_for(self.choice.device).name,
            "plans": self.choice.plans,
            "tuned": self.choice.tune,
            "threads": self.choice.threads,
            "versions": {each.name: each.version for each in (self.subject, *self.peers)},
            "load_avg": load_average(),
        }

    @property
    def arrays(self) -> str:
        """The kind of array whose clock times the run."""
        return _device_arrays(self.choice.device)


def _device_arrays(device: str) -> str:
    if device == "sycl" and importlib.util.find_spec("dpnp"):
        return "dpnp"
    if device != "cuda":
        return "numpy"
    if importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available():
        return "torch:cuda"
    if importlib.util.find_spec("cupy"):
        return "cupy"
    raise NotInstalled("timing on cuda needs device arrays: install CuPy, or PyTorch with CUDA")


def _gpu_name(arrays: str) -> str:
    if arrays == "torch:cuda":
        return str(importlib.import_module("torch").cuda.get_device_name())
    runtime = importlib.import_module("cupy").cuda.runtime
    return str(runtime.getDeviceProperties(runtime.getDevice())["name"].decode())
