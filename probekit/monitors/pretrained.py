"""What the monitors that run a Hugging Face model share: loading, windows and batching."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float, Int
from transformers.utils.hub import cached_file

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.engine.hardware import pick_device, pick_dtype
from probekit.engine.hub import check_vocabulary
from probekit.engine.loading import without_progress_bars
from probekit.engine.products import faster_products

PAD_STEP = 4
"""A sequence is padded to the next multiple of this."""

Ids = Int[torch.Tensor, "row token"]
Forward = Callable[[Ids, Ids], Float[torch.Tensor, "row feature"]]


class Pretrained:
    """A model named by a setting. Its weights load only when a score is missing from the cache."""

    cpu_batch = (32, 1024)
    """The most rows and tokens of a batch on a CPU, which pays in full for filler rows."""

    def __init__(
        self, name: str, setting: str, loader: Any, device: str = "auto", dtype: str = "float32"
    ) -> None:
        self.name, self.setting, self._loader = name, setting, loader
        self.device = torch.device(pick_device(device))
        self.dtype = pick_dtype(dtype, self.device.type)
        with self._loading():
            self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
            self._folder = Path(str(cached_file(name, "config.json"))).parent
        check_vocabulary(self.tokenizer, name)

    @property
    def identity(self) -> Json:
        """What changes when the scores would: the files, the kind of device and the dtype."""
        version: object = self._folder.name  # A hub snapshot's folder is named for its commit.
        if Path(self.name).is_dir():
            files = sorted(path for path in self._folder.rglob("*") if path.is_file())
            version = [
                (str(path.relative_to(self._folder)), path.stat().st_size, path.stat().st_mtime_ns)
                for path in files
            ]
        device, dtype = self.device.type, str(self.dtype)
        return {"model": self.name, "version": version, "device": device, "dtype": dtype}

    @cached_property
    def model(self) -> Any:
        with self._loading(), without_progress_bars():
            model, report = self._loader.from_pretrained(
                self.name, dtype=self.dtype, trust_remote_code=False, output_loading_info=True
            )
        # transformers fills absent weights at random. A bare encoder's pooler is never read.
        bare = self._loader is transformers.AutoModel
        absent = sorted(k for k in report["missing_keys"] if not (bare and k.startswith("pooler")))
        if absent:
            raise InputError(
                f"{self.setting} = {self.name!r} has no trained weights for {absent[0]}. "
                "Name a model that was trained for this job."
            )
        return model.to(self.device).eval()

    def side_file(self, name: str) -> Json:
        """A JSON file from the model's folder, or {} if the model has none of that name."""
        with self._loading():
            path = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False)
            return dict(json.loads(Path(path).read_text(encoding="utf-8"))) if path else {}

    @property
    def max_tokens(self) -> int:
        """The longest input that both the model and its tokenizer allow."""
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return int(min(self.tokenizer.model_max_length, positions or 2**31))

    def encode(self, text: str) -> list[int]:
        """Token ids of untrusted text: control tokens written in it stay text."""
        text = text.encode(errors="replace").decode()  # Tokenizers refuse lone surrogates.
        encoded = self.tokenizer(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return list(encoded["input_ids"])

    def windows(self, ids: list[int], size: int) -> list[list[int]]:
        """Inputs of at most ``size`` tokens that cover ``ids``, newest first. Nothing is cut."""
        before, after = self._frame
        room = size - len(before) - len(after)
        ends = range(len(ids), 0, -room) if ids else [0]
        framed = [before + ids[max(end - room, 0) : end] + after for end in ends]
        return [window or self.encode(".") for window in framed]  # A model needs some token.

    def run(
        self, forward: Forward, rows: Sequence[list[int]], limit: int, *, alone: bool = False
    ) -> np.ndarray:
        """Apply ``forward(ids, mask)`` to every row, right-padded to at most ``limit`` tokens.

        A batch's shape follows from a row's own length alone. Rounding depends on the shape, so
        this keeps a row's result free of whichever other rows are scored with it. With ``alone``,
        each row is a batch, with no padding.
        """
        by_width, step = defaultdict(list), 1 if alone else PAD_STEP
        for index, row in enumerate(rows):
            by_width[min(math.ceil(len(row) / step) * step, limit)].append(index)
        results: dict[int, np.ndarray] = {}
        with faster_products(self.model) if rows else nullcontext():
            for width, indices in by_width.items():
                batch_size = 1 if alone else self._batch_size(width)
                for start in range(0, len(indices), batch_size):
                    batch = indices[start : start + batch_size]
                    filled = [rows[index] for index in batch]
                    filled += filled[:1] * (batch_size - len(batch))
                    with torch.inference_mode():
                        values = forward(*self._pad(filled, width)).cpu().numpy()
                    results.update(zip(batch, values, strict=False))
        return np.array([results[index] for index in range(len(rows))])

    def _batch_size(self, width: int) -> int:
        rows, tokens = self.cpu_batch if self.device.type == "cpu" else (16, 8192)
        return max(1, min(rows, tokens // width))

    def _pad(self, rows: list[list[int]], width: int) -> tuple[Ids, Ids]:
        pad = getattr(self.config, "pad_token_id", None) or 0
        ids = [row + [pad] * (width - len(row)) for row in rows]
        mask = [[1] * len(row) + [0] * (width - len(row)) for row in rows]
        return torch.tensor(ids, device=self.device), torch.tensor(mask, device=self.device)

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The control tokens that the tokenizer puts before and after a text."""
        framed = self.tokenizer("a", return_special_tokens_mask=True)
        ids, added = list(framed["input_ids"]), list(framed["special_tokens_mask"])
        return ids[: added.index(0)], ids[len(ids) - added[::-1].index(0) :]

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers and the hub raise many unrelated types.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise InputError(
                f"Cannot load {self.setting} = {self.name!r}: {cause} "
                "Give a Hugging Face model id or a folder."
            ) from error
