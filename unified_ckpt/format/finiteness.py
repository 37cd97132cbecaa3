"""What a manifest says of values that are NaN or infinite, under two keys of the main model's `job`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict

from pydantic import TypeAdapter, ValidationError

from unified_ckpt.format.tensor_table import RUN_PREFIX
from unified_ckpt.fragment import Finiteness

DIVERGED = RUN_PREFIX + "diverged"
_NOT_FINITE = RUN_PREFIX + "not_finite"
_BY_PART = TypeAdapter(dict[str, Finiteness])


def facts(models: Mapping[str | None, Finiteness | None]) -> dict[str, str]:
    """From the findings by part name. A checkpoint that was not checked has neither key."""
    checked = {part or "": found for part, found in models.items() if found is not None}
    if len(checked) < len(models):
        return {}
    listed = {part: asdict(found) for part, found in checked.items() if found != Finiteness()}
    diverged = any(found.diverged for found in checked.values())
    return {_NOT_FINITE: json.dumps(listed)} | ({DIVERGED: "true"} if diverged else {})


def read(job: Mapping[str, str], part: str | None) -> Finiteness | None:
    try:
        return _BY_PART.validate_json(job.get(_NOT_FINITE, "")).get(part or "", Finiteness())
    except ValidationError:
        return None
