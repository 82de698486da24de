import random

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from project.cli.arguments import for_hydra
from project.errors import UserError


def parsed(*arguments):
    return OverridesParser.create().parse_override(for_hydra(arguments)[-1])


def received(argument):
    return OmegaConf.create({"value": parsed(argument).value(), "home": "/h"}).value


def test_any_text_arrives_as_typed():
    pieces = ["a", " ", "é", "[", "]", "(", ",", "=", "'", '"', "\\", "$", "{", "}", "${x}", ":", "\n", "7"]
    generator = random.Random(0)
    for _ in range(300):
        text = "x" + "".join(generator.choices(pieces, k=generator.randint(0, 8)))
        assert received(f"task.query_instruction={text}") == text


def test_a_path_arrives_as_typed_and_may_still_interpolate(tmp_path):
    assert received("data.path=Mes données/pairs [v2] (1),b.jsonl") == "Mes données/pairs [v2] (1),b.jsonl"
    assert received("hydra.run.dir=${home}/run") == "/h/run"
    (tmp_path / "${home}").mkdir()
    assert received(f"data.path={tmp_path}/${{home}}") == f"{tmp_path}/${{home}}"
    assert received("data.val=null") is None
    assert received("data.path='quoted by hand'") == "quoted by hand"


def test_a_sweep_splits_paths_but_not_prose():
    assert list(parsed("-m", "data.path=a b,é").sweep_string_iterator()) == ["'a b'", "'é'"]
    assert parsed("-m", "task.query_instruction=Look, then say").value() == "Look, then say"


def test_a_secret_is_refused_and_not_repeated():
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI") as refusal:
        for_hydra(["tracking.uri=https://me:hunter2@127.0.0.1"])
    assert "hunter2" not in str(refusal.value)
