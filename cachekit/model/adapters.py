"""What is known of a model's LoRA adapters."""

import re
from typing import Any, NamedTuple

from cachekit.model.foreign import adapter_names_in
from cachekit.model.parts import ModulePart

Names = tuple[str, ...]  # the adapters that act on a row, which are none for the base model
BASE = "__base__"  # PEFT's name for that
_EXPERT = re.compile(r"(?<!shared_)experts?\b")


class Adapter(NamedTuple):
    """Of one row."""

    names: Names
    was_active: bool = False  # when the row was made. Its keys are then those of a row that names none.


class Adapters(NamedTuple):
    loaded: frozenset[str]
    active: Names | None  # None if its layers disagree
    why_fixed: str | None  # against running a row with other adapters than the active ones
    mixes: bool  # whether each layer gets all rows, in order, so that they may differ in one forward
    by_row: list[str] | None  # PEFT's `adapter_names`, during a call that has them
    has_variants: bool  # such as DoRA


def adapters_of(parts: list[ModulePart]) -> Adapters:
    layers = [part for part in parts if "lora_A" in part.attributes["_modules"]]
    own: list[dict[str, Any]] = [part.attributes for part in layers]
    active = {_active(each) for each in own}
    reasons = {
        "the model has no LoRA adapter": not layers,
        "an adapter is merged into the weights": any(each.get("merged_adapters") for each in own),
        "a LoRA layer's forward is replaced": any("forward" in each for each in own),
        "it has trainable tokens, or other parts that cannot go by row": any(map(_is_other_part, parts)),
        "its layers have different adapters active": len(active) > 1,
        "it has adapters other than plain LoRA or DoRA": any(
            not code.is_hook for part in layers for code in part.foreign
        ),
    }
    named = [names for each in own for names in map(adapter_names_in, each["_forward_pre_hooks"].values()) if names]
    return Adapters(
        loaded=frozenset(name for each in own for name in each["scaling"]),
        active=next(iter(active)) if len(active) == 1 else None,
        why_fixed=next((reason for reason, applies in reasons.items() if applies), None),
        mixes=not any(_EXPERT.search(part.path) or "parameter_name" in part.attributes for part in layers),
        by_row=max(named, key=len, default=None),  # an encoder's are not repeated for beams
        has_variants=any(each.get("lora_variant") for each in own),
    )


def _active(layer: dict[str, Any]) -> Names:
    names = layer.get("merged_adapters") or layer["_active_adapter"]
    return () if layer["_disable_adapters"] else (names,) if isinstance(names, str) else tuple(names)


def _is_other_part(part: ModulePart) -> bool:
    own = part.attributes
    return "_disable_adapters" in own and {"lora_A", "modules_to_save"}.isdisjoint(own["_modules"])
