"""Grouping models that differ only in seed, and naming each group by what sets it apart."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from project.comparison.entries import Entry
from project.comparison.estimates import blocks_of
from project.config import resume
from project.core import terminal
from project.core.errors import UserError
from project.runs.provenance import RunOrigin
from project.runs.summary import shown

UNTUNED = "untuned"
_OF_THE_BASE = re.compile(
    r"model|dtype|(backbone|collator|model_profile)(\.(?!gradient_checkpointing|compile|balance_loss).+)?"
    r"|task\.(pooling|(\w+_)?instruction|system_prompt|thinking|max_new_tokens|width|query_fillers)"
)
_OF_THE_MERGE = re.compile(r"merge(_strategy)?(\..+)?")
_SET_BY = {
    "task": ("task.", "privileged_profile", "model_profile.", "collator."),
    "backbone": ("backbone.", "collator", "model_profile", "task.pooling", "task.query_", "task.document_"),
    "privileged_profile": ("privileged_profile.",),
    "scheduler": ("scheduler.",),
    "lora": ("lora.",),
    "merge": ("merge_strategy.",),
    "runs.merge": ("runs.merge_strategy.",),
    "trainer.precision": ("dtype",),
    "trainer.max_epochs": ("extended_from",),
    "trainer.max_steps": ("extended_from",),
}
"""A name that says which option was chosen need not list the keys that follow from it."""
_MOST_KEYS = 4


@dataclass(frozen=True)
class Recipe:
    """All that made a model, but for the seed."""

    kind: str
    settings: dict[str, Any]
    digests: list[str]

    @cached_property
    def identity(self) -> str:
        """Data and weights go by their content, since a path may have moved."""
        settings = {key: value for key, value in self.settings.items() if not resume.is_path(key)}
        return _text([self.kind, settings, self.digests])


@dataclass(frozen=True)
class Group:
    name: str
    kind: str
    members: tuple[Entry, ...]
    settings: dict[str, Any]
    """Those in which it differs from some other group."""


def recipe_of(entry: Entry) -> Recipe:
    if not entry.provenance:
        return Recipe(UNTUNED if entry.model == "base" else "model", {}, [str(entry.path)])
    each = [_settings_of(run) for run in entry.runs]
    settings = {key: _common([of.get(key) for of in each]) for of in each for key in of}
    if entry.model == "base":
        settings = {key: value for key, value in settings.items() if _OF_THE_BASE.fullmatch(key)}
        return Recipe(UNTUNED, settings, sorted({run.digests.get("backbone.path", "") for run in entry.runs}))
    kind, in_runs = entry.model, {key: settings.pop(key) for key in list(settings) if _OF_THE_MERGE.fullmatch(key)}
    merge = entry.provenance.merge if kind == "merged" else None
    own = merge | {"merge": merge.get("merge_strategy.name")} if merge else {}
    if len(each) > 1 or entry.provenance.listed:
        settings["inputs"] = _common(entry.provenance.listed or ["model"])
    if len(each) > 1:  # what was merged or picked is each run's model, which may be a merge too
        count = own.pop("merge.top_k", None) or len(each)
        top = f"the top {count} of " * (count < len(each))
        kind = f"{'merge' if kind == 'merged' else 'best'} of {top}{len(each)} runs"
        settings |= own | {f"runs.{key}": value for key, value in in_runs.items()}
    elif kind in ("merged", "chosen"):
        settings |= own or in_runs
    splits = (run.split_digest(split) for run in entry.runs for split in ("train", "val"))
    bases = (run.digests.get("backbone.path") for run in entry.runs)
    return Recipe(kind, settings, sorted({digest or "" for digest in (*splits, *bases)}))


def group_entries(entries: Sequence[Entry]) -> list[Group]:
    """Untuned models come first, and the rest in the order in which they were given."""
    found: dict[tuple[str | None, str], list[tuple[Entry, Recipe]]] = defaultdict(list)
    known = set[tuple[str | None, str, Any]]()
    for entry in sorted(entries, key=lambda entry: (entry.model != "base", entry.model == "base" and not entry.label)):
        recipe = recipe_of(entry)
        if (key := (entry.label if entry.model != "base" else None, recipe.identity, _origin(entry))) not in known:
            known.add(key)
            found[entry.label, recipe.identity].append((entry, recipe))
    sets = _joined_by_label(list(found.values()))
    recipes = [members[0][1] for members in sets]
    names, differing = _names([members[0][0] for members in sets], recipes), _differing(recipes)
    return [
        Group(name, recipe.kind, tuple(entry for entry, _ in members), _only(recipe.settings, differing))
        for name, recipe, members in zip(names, recipes, sets, strict=True)
    ]


def find_baseline(groups: Sequence[Group], wanted: str | None) -> Group:
    """By its name, its kind, its input, or a part of its name."""
    if wanted is None:
        return groups[0]
    untuned, folder = [group for group in groups if group.kind == UNTUNED], Path(wanted).resolve()
    tuned = [group for group in groups if group.kind != UNTUNED]
    tries = (
        [group for group in groups if group.name == wanted],
        untuned[:1] if wanted in (UNTUNED, "base") else [],
        [group for group in tuned if wanted in (group.kind, group.members[0].model)],
        [group for group in tuned if wanted == "picked" and group.kind.startswith("best of")],
        [group for group in tuned if any(folder in (each.path, each.path.parent) for each in group.members)],
        [group for group in groups if wanted in group.name.split(", ")],
        [group for group in groups if wanted in group.name],
    )
    matches = next(filter(None, tries), [])
    if len(matches) != 1:
        listed = "; ".join(group.name for group in matches or groups)
        raise UserError(f"baseline={wanted} fits {len(matches) or 'none'} of the groups. Name one of: {listed}.")
    return matches[0]


def _origin(entry: Entry) -> frozenset[str]:
    """Models of one recipe and origin are the same. A merge also depends on its inputs' order and its validation."""
    if entry.model == "merged":
        return frozenset([str(entry.path)])
    return frozenset(run.folder for run in entry.runs if entry.model != "base")


def _settings_of(run: RunOrigin) -> dict[str, Any]:
    settings = {key: value for key, value in run.settings.items() if key != "seed" and not resume.is_free(key)}
    choices = {
        group: run.choices[group] for group in ("backbone", "privileged_profile", "lora") if group in run.choices
    }
    names = {"task": "task.name", "scheduler": "scheduler.name", "merge": "merge_strategy.name"}
    settings.pop("task.metrics_format", None)
    settings.setdefault("extended_from", [])
    return settings | choices | {group: settings.get(key) for group, key in names.items()}


def _common(values: Sequence[Any]) -> Any:
    distinct = sorted({_text(value): value for value in values}.items())
    return distinct[0][1] if len(distinct) == 1 else [value for _, value in distinct]


def _joined_by_label(sets: Sequence[list[tuple[Entry, Recipe]]]) -> list[list[tuple[Entry, Recipe]]]:
    """Inputs with one name are repeats of one another, whatever their settings, if no two share a seed."""
    by_label = defaultdict(list)
    for place, members in enumerate(sets):
        by_label[members[0][0].label or place, members[0][1].kind].append(members)
    joined = []
    for (label, kind), parts in by_label.items():
        whole = [member for members in parts for member in members]
        if kind == UNTUNED or len(blocks_of([entry.seeds for entry, _ in whole])) < len(whole):
            joined += parts
            continue
        if len(parts) > 1 and (keys := _differing([recipe for _, recipe in whole])):
            terminal.warn(f"The models named {label} count as repeats, though they differ in {', '.join(keys)}.")
        joined.append(whole)
    return joined


def _names(firsts: Sequence[Entry], recipes: Sequence[Recipe]) -> list[str]:
    """Each is told apart from its peers: those with the same given name, or the others that are tuned or untuned."""
    names, scopes = [], [(entry.label, entry.model == "base" and not entry.label) for entry in firsts]
    for entry, recipe, scope in zip(firsts, recipes, scopes, strict=True):
        peers = [each for each, its_scope in zip(recipes, scopes, strict=True) if its_scope == scope]
        parts = [entry.label] if entry.label else []
        if recipe.kind == "model":
            parts = parts or [shown(entry.path) if entry.path.is_absolute() else str(entry.path)]
        elif len({each.kind for each in peers}) > 1 or not (entry.label or recipe.kind == "chosen"):
            parts.append(recipe.kind)
        parts += [f"{key}={_shown(key, value)}" for key, value in _only(recipe.settings, _telling(peers)).items()]
        names.append(", ".join(parts) or "tuned")
    counts, seen = Counter(names), Counter[str]()
    return [f"{name} ({(seen.update([name]), seen[name])[1]})" if counts[name] > 1 else name for name in names]


def _differing(recipes: Sequence[Recipe]) -> list[str]:
    """Groups of options first. A key that a recipe has no use for is no difference."""
    keys = dict.fromkeys([*_SET_BY, *(key for recipe in recipes for key in recipe.settings)])
    return [key for key in keys if len({_text(each.settings[key]) for each in recipes if key in each.settings}) > 1]


def _telling(recipes: Sequence[Recipe]) -> list[str]:
    """The differing keys that no chosen option explains; or, if those are many, enough to tell the recipes apart."""

    def count(keys: Iterable[str]) -> int:
        return len({_text([each.kind, _only(each.settings, keys)]) for each in recipes})

    keys: list[str] = []
    for key in _differing(recipes):
        causes = [group for group in keys if key.startswith(_SET_BY.get(group, ()))]
        if not causes or count([*causes, key]) > count(causes):
            keys.append(key)
    if len(keys) <= _MOST_KEYS:
        return keys
    return [key for place, key in enumerate(keys) if count(keys[: place + 1]) > count(keys[:place])]


def _only(settings: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: settings[key] for key in keys if key in settings}


def _shown(key: str, value: Any) -> str:
    if isinstance(value, str):
        return shown(Path(value)) if (resume.is_path(key) or key == "model") and Path(value).is_absolute() else value
    return f"[{','.join(_shown(key, each) for each in value)}]" if isinstance(value, list) else _text(value)


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)
