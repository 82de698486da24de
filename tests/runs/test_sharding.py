"""`trainer.strategy=fsdp` changes what a rank holds, and no result. The ranks are real processes, on gloo."""

import json
import platform
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from project.core.errors import UserError
from project.models.backbone import Backbone
from project.models.profiles import registry
from project.models.settings import LoraSettings
from project.models.shards import shard_of
from project.tasks import registry as tasks
from project.tasks.embedding.task import EmbeddingTask
from project.training.sharding.loading import lay_out
from tests.helpers import load_backbone, relative_error, result_of, write_pairs
from tests.processes import finish, forked
from tests.runs import parity, sharded, sharded_runs
from tests.runs.test_ranks import assert_same_run
from tests.runs.test_resume import stopped, weights_in  # noqa: F401 (a fixture)

FSDP = ["trainer.strategy=fsdp", "trainer.devices=2"]


def on_two_ranks(start, module, *arguments):
    command = [sys.executable, "-m", module.__name__, *arguments]
    with start([*command, "0"]) as first, start([*command, "1"]) as second:
        return finish(first), finish(second)


def run_cases(checkpoint, folder, accelerator, start):
    families = {family for family, _ in sharded.MODELS.values()}
    (folder / "checkpoints.json").write_text(json.dumps({family: str(checkpoint(family)) for family in families}))
    on_two_ranks(start, sharded, folder, accelerator)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def run_every_task(checkpoint, empty_store, folder, accelerator, start):
    shutil.copy(empty_store, folder)
    sharded_runs.write_commands(folder, checkpoint, accelerator)
    said = on_two_ranks(start, sharded_runs, folder)[0]
    assert said.count(", sharded,") == 2 * said.count("Resuming after step 1") == 2 * len(sharded_runs.RUNS)
    return folder


def assert_task_agrees(ranks, case, checkpoint, accelerator):
    alone = parity.outcome(case, checkpoint("qwen2_vl"), accelerator)
    for rank in ranks:
        assert relative_error(rank[case]["gradient"], alone["gradient"]) < 1e-5
        assert rank[case]["curves"] == pytest.approx(alone["curves"], rel=1e-5)
        assert rank[case]["metrics"] == pytest.approx(alone["metrics"], rel=1e-5)


def assert_model_agrees(ranks, case, checkpoint, accelerator):
    family, options = sharded.MODELS[case]
    alone = sharded.on_model(case, {family: checkpoint(family)}, accelerator, sharded.whole)
    for rank in ranks:
        assert relative_error(rank[case]["gradient"], alone["gradient"]) < (1e-2 if "dtype" in options else 1e-5)
        assert rank[case]["signature"] == alone["signature"]
    assert [len(rank[case]["said"]) for rank in ranks] == [0, "fails" in options]


@pytest.fixture(scope="module")
def ranks(checkpoint, tmp_path_factory):
    return run_cases(checkpoint, tmp_path_factory.mktemp("sharded"), "cpu", forked)


@pytest.fixture(scope="module")
def runs(checkpoint, empty_store, tmp_path_factory):
    return run_every_task(checkpoint, empty_store, tmp_path_factory.mktemp("runs"), "cpu", forked)


@pytest.mark.parametrize("case", parity.CASES)
def test_two_sharded_ranks_give_the_gradient_and_scores_of_one_for_every_task(ranks, checkpoint, case):
    assert_task_agrees(ranks, case, checkpoint, "cpu")


@pytest.mark.parametrize("case", sharded.MODELS)
def test_two_sharded_ranks_give_the_gradient_of_one_however_the_model_is_built_and_tuned(ranks, checkpoint, case):
    assert_model_agrees(ranks, case, checkpoint, "cpu")


@pytest.mark.parametrize("case", sharded.HOOKS)
def test_a_users_hook_on_a_sharded_layer_gets_the_gradient_of_a_whole_model(ranks, checkpoint, case):
    for number, rank in enumerate(ranks):
        alone = sharded.with_hook(case, checkpoint("qwen2_vl"), "cpu", sharded.whole, sharded.items_of(number))
        assert relative_error(rank[case], alone) < 1e-5


def test_one_layer_is_whole_at_a_time_and_none_between_passes(ranks):
    matrices = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]
    expected = [[f"{layer}.{matrix}" for matrix in matrices] for layer in (0, 1, 1, 0)]
    assert [rank["whole layers"] for rank in ranks] == [[*expected, []]] * 2


def test_a_layer_of_a_known_shape_has_one_matrix_of_its_mlp_whole_at_a_time(ranks):
    assert [rank["in parts"] for rank in ranks] == [[*([f"{layer}.mlp.up_proj"] for layer in (0, 1, 1, 0)), []]] * 2


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the leak is in glibc's heap")
def test_gathering_small_layers_does_not_leak_them(ranks):
    assert all(layers < 10 and is_finite for layers, is_finite in (rank["growth"] for rank in ranks))


@pytest.mark.parametrize("tokens", sharded.VOCABULARIES)
def test_a_sharded_vocabulary_gives_torchs_embeddings_logits_and_gradient(ranks, tokens):
    for (pairs, refusal), askings in zip((rank[tokens] for rank in ranks), (3, 1), strict=True):
        assert len(pairs) == 3 * askings and refusal == f"token {tokens} is not among the model's {tokens}"
        for ours, plain in pairs:
            torch.testing.assert_close(ours, plain)


def test_a_ranks_logits_have_the_same_bits_whatever_the_other_asks_for(ranks):
    assert ranks[0]["teacher gap"] == 0


@pytest.mark.parametrize(
    ("family", "profile", "lora", "expected"),
    [
        ("qwen2_vl", {}, {}, {"embed_tokens", "lm_head"}),
        ("smollm2", {}, {}, {"embed_tokens"}),  # which the output layer is tied to
        ("gemma3", {}, {}, set()),
        ("minilm", {}, {}, set()),
        ("qwen2_vl", {"hooks": ["nothing"]}, {}, set()),
        ("qwen3_vl_moe", {}, {"r": None, "alpha": None}, {"lm_head"}),  # its embeddings are trained
    ],
)
def test_only_plain_frozen_embeddings_and_output_layers_are_sharded(
    checkpoint, monkeypatch, family, profile, lora, expected
):
    def build(device):
        return load_backbone(family, checkpoint(family), device=device, profile=profile)

    monkeypatch.setattr(registry, "_hooks", {})
    registry.register_hook("nothing", patch_model=lambda model: None)
    layout = lay_out(build, LoraSettings(**{"r": 4, "alpha": 8} | lora), 2)
    shards = {name: shard_of(weight) for name, weight in layout.named_parameters()}
    assert {name.split(".")[-2] for name, shard in shards.items() if shard and not shard.layer} == expected


def test_a_sharded_run_shares_the_feature_cache_of_a_whole_model(ranks, checkpoint, tmp_path):
    assert ranks[0]["features"] == sharded.feature_folder(checkpoint("qwen2_vl"), "cpu", sharded.whole, tmp_path)


def test_a_model_that_reads_its_sharded_output_weight_itself_is_refused(ranks):
    assert all("gives NaN logits when it is sharded" in rank["reads its weight"] for rank in ranks)


def test_a_users_callback_reads_the_whole_embeddings_and_output_layer(train, checkpoint):
    Path("reader.py").write_text(
        "import lightning, torch\n"
        "class Reader(lightning.Callback):\n"
        "    def on_train_start(self, trainer, module):\n"
        "        ends = module.backbone.model.get_input_embeddings(), module.backbone.model.get_output_embeddings()\n"
        "        torch.save([each.weight.data for each in ends], f'{trainer.global_rank}.pt')\n"
    )
    train(*FSDP, "trainer.max_steps=1", "callbacks.reader._target_=reader.py:Reader")
    model = load_backbone("qwen2_vl", checkpoint("qwen2_vl")).model
    for rank in range(2):
        embeddings, output = torch.load(f"{rank}.pt")
        assert embeddings.equal(model.get_input_embeddings().weight) and output.equal(model.lm_head.weight)


def test_a_users_task_gets_the_vocabulary_and_layers_whole_and_recomputing_the_layers(ok, tiny_run, monkeypatch):
    monkeypatch.setattr(tasks, "_registered", {"mine": type("Mine", (EmbeddingTask,), {})})
    with mock.patch("project.training.build.lay_out", wraps=lay_out) as spy:
        ok("preview", *tiny_run(*FSDP)), ok("preview", *tiny_run(*FSDP, "task=mine"))
        ok("preview", *tiny_run(*FSDP, "backbone.gradient_checkpointing=true"))
    assert [call.kwargs["vocabulary"] for call in spy.call_args_list] == [True, False, True]
    assert [call.kwargs["whole_layers"] for call in spy.call_args_list] == [False, True, True]


def test_the_callbacks_that_we_offer_keep_nothing_whole(ok, tiny_run):
    with mock.patch("project.training.build.lay_out", wraps=lay_out) as spy:
        ok("preview", *tiny_run(*FSDP, "callbacks=[early_stopping,lr_monitor]"))
    assert spy.call_args.kwargs == {"vocabulary": True, "whole_layers": False}


def test_a_step_that_fails_on_one_rank_fails_on_both(ranks):
    assert all("fails_if_odd returned None" in rank["failure"] for rank in ranks)


def test_a_hook_that_changes_a_sharded_weight_is_refused(ranks):
    assert "layers.0.mlp.up_proj.weight is changed after that" in ranks[0]["hook"]


@pytest.mark.parametrize("task", sharded_runs.RUNS)
def test_a_sharded_run_resumes_to_the_very_weights_and_scores_of_an_unbroken_one(runs, task):
    resumed, unbroken, at_first = (runs / task / name for name in ("resumed", "unbroken", "stopped"))
    for name in ("checkpoints/last", "merged"):
        assert weights_in(resumed / name) == weights_in(unbroken / name) != weights_in(at_first / "checkpoints/last")
    assert result_of(resumed) == result_of(unbroken)


@pytest.mark.parametrize("task", ["multi_vector", "opsd"])
def test_a_sharded_run_resumes_on_one_rank_with_the_whole_model(runs, ok, task):
    resumed, unbroken = runs / task / "stopped", runs / task / "unbroken"
    ok("train", f"resume={resumed}", "trainer.strategy=ddp", "trainer.devices=1")
    assert_same_run(resumed, unbroken)
    assert files_in(resumed / "checkpoints") == files_in(unbroken / "checkpoints")


def files_in(folder):
    return {file.relative_to(folder): file.stat().st_size for file in folder.rglob("*.safetensors")}


def test_a_run_on_one_rank_resumes_sharded_over_three(train, stopped, ok):  # noqa: F811
    options = ["trainer.max_steps=2", "data.batch_size=4"]
    train(*options, "hydra.run.dir=unbroken")
    stopped(1, *options)
    assert "3 × cpu, sharded" in ok("train", "resume=run", "trainer.strategy=fsdp", "trainer.devices=3")
    assert_same_run("run", "unbroken")


def test_preview_counts_a_ranks_shards_and_the_layers_that_it_gathers(ok, tiny_run, checkpoint, tmp_path):
    """Only the config is read, so it can describe 8 GiB of layers."""
    config = json.loads((shutil.copytree(checkpoint("smollm2"), tmp_path / "large") / "config.json").read_text())
    shape = {"num_hidden_layers": 16, "hidden_size": 4096, "intermediate_size": 10920}
    (tmp_path / "large/config.json").write_text(json.dumps(config | shape))
    model = ["backbone=auto", "backbone.path=large", f"data.path={write_pairs(tmp_path, images=False)}"]

    def preview(*options):
        shown = ok("preview", *tiny_run(*model, "data.chunk_size=1", *options))
        return float(re.search(r"peak memory: (\S+)", shown)[1]), " ".join(shown.split())

    (replicated, hint), (split, _) = preview("trainer.devices=4"), preview("trainer.devices=4", FSDP[0])
    assert replicated - split == pytest.approx(8 * 3 / 4 - 2 * 8 / 16 / 3, abs=0.15)
    assert "trainer.strategy=fsdp splits" in hint and "has only one rank" in preview(FSDP[0])[1]


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("backbone.quantization=nf4", "can't shard four-bit weights"),
        ("backbone.compile=true", "can't shard compiled layers"),
        ("lora=none", "Train with LoRA, or fewer layers"),
    ],
)
def test_settings_that_cannot_be_sharded_are_refused_with_the_reason(refused, tiny_run, option, reason):
    assert reason in refused("preview", *tiny_run(*FSDP, option))


@pytest.mark.parametrize(
    ("command_name", "options", "advice"),
    [
        ("train", [], "trainer.strategy=fsdp"),
        ("train", FSDP[:1], "with more trainer.devices."),
        ("evaluate", [], "all of it"),
    ],
)
def test_a_model_that_does_not_fit_is_told_what_would_help(
    refused, tiny_run, embedder, pairs_file, monkeypatch, command_name, options, advice
):
    monkeypatch.setattr(Backbone, "to", mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    arguments = tiny_run(*options) if command_name == "train" else [f"model={embedder}", f"data.path={pairs_file}"]
    said = refused(command_name, *arguments)
    assert "The model doesn't fit" in said and advice in said


def test_a_tuned_model_to_start_from_is_refused_with_the_command_that_folds_it(refused, embedder, pairs_file):
    assert f"project.export model={embedder}" in refused(
        "preview", f"model={embedder}", f"data.path={pairs_file}", *FSDP
    )


def test_a_checkpoint_that_is_quantised_or_has_no_known_layers_is_refused(checkpoint, tmp_path):
    def lay_out_from(folder, **options):
        lay_out(lambda device: load_backbone("smollm2", folder, device=device, **options), None, 2)

    with pytest.raises(UserError, match="model_profile.language_layers"):
        lay_out_from(checkpoint("smollm2"), profile={"language_layers": None})
    file = shutil.copytree(checkpoint("smollm2"), tmp_path / "fp8") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(UserError, match="is stored quantised"):
        lay_out_from(file.parent)
