"""What all settings share: they are frozen, and a bad one gets a plain message."""

import difflib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from probekit.errors import InputError


class Settings(BaseModel):
    """Frozen, validated settings. Each field's docstring is the help of its flag."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str = "settings") -> Self:
        """Validate ``values``; ``source`` says where they came from, for the message."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            problems = dict.fromkeys(cls._explain(problem) for problem in error.errors())
            raise InputError(f"{source}: " + "; ".join(problems) + ".") from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        name = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, cls.model_fields, n=1)
            return f"{name} is not a setting" + (f" (did you mean {close[0]}?)" if close else "")
        message = str(problem["msg"]).removeprefix("Value error, ")
        if not name:
            return message
        return f"{name} = {problem['input']!r:.80}: {message[0].lower()}{message[1:]}"
