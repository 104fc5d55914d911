"""Pick a device and a dtype for this machine, and see how much memory is free."""

import ctypes
import gc
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from probekit.core.errors import InputError, ProbekitError

T = TypeVar("T")
SPREAD = "spread"
"""The device setting that spreads a model over every GPU."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def pick_device(setting: str) -> str:
    if setting == "auto":
        if torch.cuda.is_available():
            return "cuda"
        return "mps" if torch.backends.mps.is_available() else "cpu"
    kind, _, number = ("cuda" if setting == SPREAD else setting).partition(":")
    present = {
        "cpu": 1,
        "cuda": torch.cuda.device_count(),
        "mps": torch.backends.mps.is_available(),
    }
    if int(number or 0) >= present[kind]:
        raise InputError(f"device = {setting!r}: this machine has no such device. Use auto or cpu.")
    return setting


def has_fast_bfloat16(device: str) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulation is far slower than float32."""
    if device == "cpu":
        features = torch.cpu.get_capabilities()
        return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return device != "mps" and torch.cuda.is_bf16_supported(including_emulation=False)


def has_slow_blas() -> bool:
    """MKL multiplies float32 on AMD's AVX-512 processors at half the speed of oneDNN."""
    features = torch.cpu.get_capabilities()
    return bool(
        "AMD" in features.get("cpu_name", "")
        and features.get("avx512_f")
        and torch.backends.mkldnn.is_available()
    )


def pick_dtype(setting: str, device: str) -> torch.dtype:
    if setting == "auto":
        return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[setting]


def keep_freed_memory() -> None:
    """Let glibc keep up to 512 MB of freed memory for the next tensors.

    It otherwise hands them back to the system, and faulting them in again can take a quarter of a
    pass over a long prompt.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 2**29)


def free_host_memory() -> int:
    """Bytes that this process may still take, within a container's or a batch job's limit."""
    used = psutil.Process().memory_info().rss
    return min([int(psutil.virtual_memory().available), *(n - used for n in memory_limits())])


def memory_limits(root: Path = Path("/")) -> list[int]:
    """The limits of this process's control groups and of those above them, in cgroup v1 and v2."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount = root / "sys/fs/cgroup" / controllers
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            # A container sees its own group at the mount point, under whatever name it has.
            own = Path(group.lstrip("/"))
            files = (mount / folder / name for folder in (own, *own.parents))
            limits += [file.read_text().strip() for file in files if file.is_file()]
    return [int(limit) for limit in limits if limit.isdigit()]


def free_memory(devices: set[torch.device]) -> int:
    """Bytes left for a cache that is divided evenly among ``devices``."""
    gpus = [device for device in devices if device.type == "cuda"]
    if gpus:
        return len(gpus) * min(torch.cuda.mem_get_info(gpu)[0] for gpu in gpus)
    if any(device.type == "mps" for device in devices):
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return free_host_memory()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    phrases = ("out of memory", "can't allocate memory")  # Apple's and the CPU's allocators
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def halving(size: int, compute: Callable[[int], T], failure: str) -> tuple[T, int]:
    """Call ``compute`` with a batch size, halved while memory runs out. Return the size too."""
    while size:
        try:
            return compute(size), size
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        size //= 2
        gc.collect()
        torch.cuda.empty_cache()
    raise ProbekitError(failure)
