import math

import pytest
import torch

from project.core.errors import UserError
from project.data.rows import Item, Pair
from project.data.splits import Splits
from project.models.embedder import embed
from project.models.shards import Shard
from project.tasks.embedding.module import EmbeddingModule
from project.tasks.embedding.settings import EmbeddingSettings
from project.tasks.module import TrainingArgs
from project.tasks.settings import OptimizerSettings
from tests.helpers import VISION_FAMILIES, add_lora, gradients, picture, relative_error, train_step

A, B, C, D, E, F, G = (Item.of(text) for text in ("red", "a blue square", "green", "ring", "circle", "an", "shape"))
Q, R, S = Item.of(picture(0), "Name it."), Item.of(picture(1, (84, 28)), "Name it."), Item.of("Which is green?")
ROWS = [Pair(Q, A), Pair(R, B, (D,)), Pair(S, C, (E, F, Item.of(picture(2)))), Pair(Item.of(picture(3)), G)]


def module_of(backbone, rows=ROWS, chunk_size=None, **settings):
    settings = EmbeddingSettings(
        **{"temperature": 0.1, "query_instruction": "Ask.", "document_instruction": "Say."} | settings
    )
    return EmbeddingModule(
        backbone, TrainingArgs(steps=4, batch_size=len(ROWS), chunk_size=chunk_size), settings, Splits(rows, [], [])
    )


def step(module, rows=ROWS):
    return module.gradient(module.collate_fn()(rows))["train/loss"], gradients(module)


def by_hand(backbone, contests, instructions=("Ask.", "Say.")):
    """The mean loss of (asker, right one, wrong ones), with each item embedded alone."""

    def vector(item, instruction):
        return embed(backbone, [backbone.collator.prepare(item, instruction)], "last")[0]

    losses = []
    for asker, right, wrong in contests:
        weights = [
            (vector(asker, instructions[0]) @ vector(item, instructions[1]) / 0.1).exp() for item in (right, *wrong)
        ]
        losses.append(-(weights[0] / sum(weights)).log())
    return sum(losses) / len(losses)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_rows_with_0_1_and_3_negatives_give_the_hand_computed_loss_and_gradient(backbone_of, family):
    module = module_of(add_lora(backbone_of(family)))
    loss, gradient = step(module)
    documents = [item for row in ROWS for item in row.items[1:]]
    module.zero_gradients()
    expected = by_hand(
        module.backbone, [(r.query, r.positive, [d for d in documents if d != r.positive]) for r in ROWS]
    )
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(gradient, gradients(module)) < 1e-4


def test_changing_only_a_negative_changes_the_loss(backbone_of):
    module = module_of(add_lora(backbone_of()))
    assert step(module, [Pair(Q, A, (B,))])[0] != pytest.approx(step(module, [Pair(Q, A, (C,))])[0], rel=1e-3)


def test_rows_that_share_a_positive_or_a_query_are_not_each_others_negatives(backbone_of):
    # R has Q's text and another image, so it is another query.
    rows = [Pair(Q, A), Pair(Item.of(picture(0), "Name it."), B), Pair(R, B), Pair(S, C, (A,))]
    backbone = add_lora(backbone_of())
    forward = by_hand(backbone, [(Q, A, [C]), (Q, B, [C]), (R, B, [A, C]), (S, C, [A, B])]).item()
    backward = by_hand(backbone, [(A, Q, [R, S]), (B, Q, [S]), (B, R, [S]), (C, S, [Q, R])], ("Say.", "Ask.")).item()
    assert step(module_of(backbone, rows), rows)[0] == pytest.approx(forward, rel=1e-5)
    assert step(module_of(backbone, rows, symmetric=True), rows)[0] == pytest.approx((forward + backward) / 2, rel=1e-5)


def test_a_querys_positive_from_a_row_outside_the_batch_is_no_negative(backbone_of):
    backbone, batch = add_lora(backbone_of()), [Pair(Q, A, (C,)), Pair(R, B)]
    expected = by_hand(backbone, [(Q, A, [C]), (R, B, [A, C])]).item()
    assert step(module_of(backbone, [*batch, Pair(Q, B)]), batch)[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("parts", [["language_model"], ["vision_tower"]])
@pytest.mark.parametrize("chunk_size", [1, 3])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_gradcache_gives_the_gradient_of_one_big_batch(backbone_of, family, chunk_size, parts):
    backbone = add_lora(backbone_of(family), parts=parts)
    _, expected = step(module_of(backbone))
    sizes = []
    backbone.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    assert relative_error(step(module_of(backbone, chunk_size=chunk_size))[1], expected) < 1e-5
    assert max(sizes) == chunk_size


def test_queries_and_positives_share_a_pass_unless_a_chunk_size_is_given(backbone_of):
    backbone, rows = add_lora(backbone_of()), [Pair(A, B), Pair(C, D), Pair(E, F), Pair(G, S)]
    whole, halves = (module_of(backbone, rows, chunk_size) for chunk_size in (None, 4))
    assert [[len(chunk.items) for chunk in each.chunks(each.collate_fn()(rows))[0]] for each in (whole, halves)] == [
        [8],
        [4, 4],
    ]
    assert relative_error(step(whole, rows)[1], step(halves, rows)[1]) < 1e-5


def test_gradcache_embeds_its_largest_chunk_once_and_holds_one_graph_at_a_time(backbone_of):
    module, events = module_of(add_lora(backbone_of()), chunk_size=3), []

    def watch(_, arguments, outputs):
        events.append(sum(len(item.ids) for item in arguments[0]))
        if outputs[0].requires_grad:
            outputs[0].register_hook(lambda _: events.append("backward"))

    module.backbone.register_forward_hook(watch)
    step(module)
    *others, largest = sorted(
        sum(len(item.ids) for item in chunk.items) for chunk in module.chunks(module.collate_fn()(ROWS))[0]
    )
    assert others and events == [*others, *(each for size in (largest, *others[::-1]) for each in (size, "backward"))]


def test_gradcache_replays_the_same_dropout(backbone_of):
    backbone = add_lora(backbone_of(), dropout=0.5)
    cached, kept = module_of(backbone, chunk_size=2), module_of(backbone, chunk_size=2)
    kept.args = TrainingArgs(steps=4, batch_size=2, chunk_size=2)  # the same chunks, which now hold a whole batch each
    gradient = step(cached)[1]
    assert relative_error(gradient, step(kept)[1]) < 1e-5
    cached.step = 1
    assert relative_error(gradient, step(cached)[1]) > 0.1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_half_precision_gradcache_gives_every_b_a_gradient_near_float32s(backbone_of, dtype):
    module = module_of(add_lora(backbone_of(dtype=dtype)), chunk_size=2)
    module.scaler = torch.amp.GradScaler("cpu", init_scale=4, enabled=module.scaler.is_enabled())
    gradient = step(module)[1] / module.scaler.get_scale()
    assert all(weight.grad.any() for weight in module.weights.values())
    assert relative_error(gradient, step(module_of(add_lora(backbone_of())))[1]) < 0.2


def test_a_validation_pass_does_not_change_the_next_gradient(backbone_of, tmp_path):
    module = module_of(add_lora(backbone_of(), dropout=0.3), chunk_size=2)
    module.backbone.reuse_features(tmp_path, 2**20)
    before = step(module)[1]
    assert module.score(ROWS, "") == module.score(ROWS, "")
    assert relative_error(step(module)[1], before) < 1e-6


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_first_step_is_in_training_mode_with_gradient_checkpointing_really_on(backbone_of, family):
    def watch(checkpointing):
        backbone, modes = add_lora(backbone_of(family), gradient_checkpointing=checkpointing), []
        layer = backbone.model.get_submodule(backbone.profile.language_layers)[0]
        layer.mlp.register_forward_pre_hook(lambda module, _: modes.append(module.training))
        return step(module_of(backbone))[1], modes

    (plain, once), (recomputed, twice) = watch(False), watch(True)
    assert all(twice) and len(twice) == 2 * len(once)
    assert relative_error(recomputed, plain) < 1e-6


def test_steps_equal_a_plain_adamw_loop_with_clipping_and_warm_up(backbone_of):
    args = TrainingArgs(steps=4, batch_size=4, optimizer=OptimizerSettings(lr=1e-3, warmup_ratio=0.5, weight_decay=0.1))
    ours = EmbeddingModule(add_lora(backbone_of()), args, EmbeddingSettings(), Splits(ROWS, [], []))
    plain = EmbeddingModule(add_lora(backbone_of()), args, EmbeddingSettings(), Splits(ROWS, [], []))
    optimizer = torch.optim.AdamW(plain.weights.values(), weight_decay=0.1)
    for lr in [5e-4, 1e-3, 1e-3, 5e-4]:
        assert train_step(ours, ours.collate_fn()(ROWS))["train/lr"] == pytest.approx(lr)
        step(plain)
        assert torch.nn.utils.clip_grad_norm_(plain.weights.values(), 1.0) > 1
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    assert all(torch.allclose(ours.weights[name], weight) for name, weight in plain.weights.items())


@pytest.mark.parametrize("sharded", [False, True])
def test_a_loss_that_is_not_finite_stops_before_the_weights_change(backbone_of, sharded):
    module = module_of(add_lora(backbone_of()))
    weight = module.backbone.model.get_input_embeddings().weight.fill_(torch.nan)
    if sharded:
        Shard(None, 2).mark(weight)
    with pytest.raises(UserError, match="Step 1 gave a loss of nan") as raised:
        train_step(module, module.collate_fn()([Pair(Q, A, (B,), "pairs.jsonl, row 7")]))
    assert ("A sharded weight is NaN" in str(raised.value)) == sharded
    assert all(weight.isfinite().all() for weight in module.weights.values())


def test_a_rows_own_instruction_replaces_the_runs_and_makes_it_another_query(backbone_of):
    backbone, rows = add_lora(backbone_of()), [Pair(Q.told("Colour?"), A.told("")), Pair(Q.told("Form?"), E.told(""))]
    losses = [by_hand(backbone, [(Q, A, [E])], ("Colour?", "")), by_hand(backbone, [(Q, E, [A])], ("Form?", ""))]
    assert step(module_of(backbone, rows), rows)[0] == pytest.approx(sum(losses).item() / 2, rel=1e-5)


def test_a_positive_under_another_instruction_is_no_negative(backbone_of):
    rows = [Pair(Q, A), Pair(R, A.told("Other."))]
    assert step(module_of(add_lora(backbone_of()), rows), rows)[0] == 0


def test_every_loss_option_changes_the_loss_and_gradcache_keeps_its_gradient(backbone_of):
    backbone = add_lora(backbone_of())
    options = {"hardness": 9, "false_negative_margin": 0, "matryoshka_dims": [8]}
    losses = [step(module_of(backbone, **each))[0] for each in [{}, *({key: options[key]} for key in options)]]
    assert len({round(loss, 4) for loss in losses}) == 4
    whole, cached = (
        step(module_of(backbone, chunk_size=size, learn_temperature=True, **options))[1] for size in (None, 1)
    )
    assert relative_error(cached, whole) < 1e-5
    with pytest.raises(UserError, match="matryoshka_dims has 64, but .* 32"):
        module_of(backbone, matryoshka_dims=[64])


def test_the_temperatures_gradient_is_the_slope_of_the_loss(backbone_of):
    backbone = add_lora(backbone_of())
    colder, hotter = (step(module_of(backbone, temperature=0.1 * math.exp(shift)))[0] for shift in (-0.01, 0.01))
    assert step(module_of(backbone, learn_temperature=True))[1][-1] == pytest.approx((colder - hotter) / 0.02, rel=1e-2)
