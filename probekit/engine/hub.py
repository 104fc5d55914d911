"""Read a model's files from a folder or the Hugging Face hub, with a plain message on failure."""

from pathlib import Path
from typing import Any

from probekit.core.errors import InputError, ProbekitError
from probekit.engine.adapters import adapter_config
from probekit.engine.settings import HubSettings
from probekit.store.atomic import explaining_full_disk


def from_hub(kind: Any, settings: HubSettings, **options: Any) -> Any:
    try:
        with explaining_full_disk(Path(settings.model)):
            return kind.from_pretrained(
                settings.model,
                revision=settings.revision,
                trust_remote_code=settings.trust_remote_code,
                **options,
            )
    except ProbekitError:
        raise
    except Exception as error:  # the hub, the file formats and each architecture have their own
        from probekit.engine.hardware import is_out_of_memory

        if is_out_of_memory(error):
            raise ProbekitError(
                f"The model {settings.model} does not fit in memory. Try --dtype bfloat16, "
                "--device spread, or a smaller model."
            ) from error
        if "trust_remote_code" in str(error):
            raise InputError(
                f"The model {settings.model} needs to run its own Python code. If you trust it, "
                "pass --trust-remote-code."
            ) from error
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the model {settings.model}: {cause}\nGive the id of a causal language "
            "model on huggingface.co (a gated one needs HF_TOKEN), or a folder that holds one."
        ) from error


def load_tokenizer(settings: HubSettings) -> Any:
    from transformers import AutoTokenizer

    adapter = adapter_config(settings)
    if adapter and not _has_tokenizer(settings):
        base = {"model": adapter["base_model_name_or_path"], "revision": adapter.get("revision")}
        settings = settings.model_copy(update=base)
    tokenizer = from_hub(AutoTokenizer, settings)
    check_vocabulary(tokenizer, settings.model)
    return tokenizer


def check_vocabulary(tokenizer: Any, name: str) -> None:
    """Without a tokenizer's files, transformers makes one that reads every text alike."""
    words = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
    if len(words - set(tokenizer.all_special_tokens)) <= 2:
        raise InputError(
            f"{name} holds no tokenizer. Save the model's own beside its weights, with "
            "tokenizer.save_pretrained, or pass it as tokenizer= in Python."
        )


def _has_tokenizer(settings: HubSettings) -> bool:
    from transformers.utils.hub import has_file

    return bool(has_file(settings.model, "tokenizer_config.json", revision=settings.revision))
