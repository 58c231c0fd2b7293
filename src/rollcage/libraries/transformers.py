"""Knows which samplers of the transformers library shuffle."""

from __future__ import annotations

from typing import Any

from rollcage.dataset import samplers

_ALWAYS = ("LengthGroupedSampler", "DistributedLengthGroupedSampler")
_OPTIONALLY = ("DistributedSamplerWithLoop", "BatchRebalanceSampler")


def shuffles(sampler: Any) -> bool | None:
    return samplers.shuffles_by_name(sampler, "transformers.trainer_pt_utils", _ALWAYS, _OPTIONALLY)
