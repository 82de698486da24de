"""evaluate, train and mine on a collection."""

import json
import shlex
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import pytrec_eval

import project
from project.commands import reranking
from tests.helpers import read_jsonl, result_of, write_jsonl

WORDS = "red blue green circle square question answer name the shape".split()  # noqa: SIM905
SPLITS = {"train": range(8), "dev": range(8, 11), "test": range(11, 16)}


def texts(count, length, seed):
    generator = np.random.default_rng(seed)
    return {str(at): " ".join(generator.choice(WORDS, length)) for at in range(count)}


DOCUMENTS, QUERIES = texts(40, 7, 0), texts(16, 4, 1)
DOCUMENTS["twin"] = DOCUMENTS["0"]
QRELS = {query: {str((5 * int(query) + k) % 30): 2 - k for k in range(3)} for query in QUERIES}


@pytest.fixture
def collection(tmp_path):
    (tmp_path / "set/qrels").mkdir(parents=True)
    for name, entries in {"corpus": DOCUMENTS | {"empty": ""}, "queries": QUERIES}.items():
        write_jsonl(tmp_path / f"set/{name}.jsonl", [{"_id": key, "text": text} for key, text in entries.items()])
    for split, queries in SPLITS.items():
        lines = [f"{query}\t{at}\t{grade}\n" for query in queries for at, grade in QRELS[str(query)].items()]
        (tmp_path / f"set/qrels/{split}.tsv").write_text("".join(["query-id\tcorpus-id\tscore\n", *lines]))
    return "data.path=set"


def scores_of(model, documents):
    """Each text is scored once, since rounding would break the tie between equal documents on some processors."""
    model, distinct = project.load(model), list(dict.fromkeys(documents.values()))
    scores = model.encode_query(list(QUERIES.values())) @ model.encode_document(distinct).T
    scores = scores[:, [distinct.index(text) for text in documents.values()]]
    return {query: dict(zip(documents, row, strict=True)) for query, row in zip(QUERIES, scores.tolist(), strict=True)}


def without_the_empty_document():
    write_jsonl(Path("set/corpus.jsonl"), [{"_id": key, "text": text} for key, text in DOCUMENTS.items()])


def by_trec_eval(run, split):
    names = {"ndcg_cut_10": "ndcg_at_10", "recall_5": "recall_at_5", "recip_rank": "mrr", "map": "map"}
    qrels = {str(query): QRELS[str(query)] for query in SPLITS[split]}
    found = pytrec_eval.RelevanceEvaluator(qrels, {*names}).evaluate(run).values()
    return {ours: np.mean([each[theirs] for each in found]) for theirs, ours in names.items()}


def test_a_run_is_validated_and_tested_on_the_whole_corpus_and_evaluate_agrees(ok, train, collection):
    without_the_empty_document()
    out = train(collection, "trainer.max_steps=2", "task.metric=ndcg_at_10").out
    result, run = result_of(), scores_of("run", DOCUMENTS)
    for split, name in {"val": "dev", "test": "test"}.items():
        expected = by_trec_eval(run, name)
        assert {key: result["scores"][result["chosen"]][split][key] for key in expected} == pytest.approx(expected)
    assert result["documents"] == {"val": 41, "test": 41} and "41 on test" in out

    assert "5 queries, each against 41 documents" in ok("evaluate", "model=run", collection, "output=scores.json")
    found, lines = json.loads(Path("scores.json").read_text()), read_jsonl(Path("scores.rows.jsonl"))
    assert found["metrics"] == pytest.approx(result["scores"][result["chosen"]]["test"]) and found["documents"] == 41
    assert [line["id"] for line in lines] == list(map(str, SPLITS["test"]))
    assert lines[0]["right"] == [{"id": "25", "grade": 2}, {"id": "26", "grade": 1}]

    suggested = shlex.split(ok("mine", "model=run", collection, "output=mined.jsonl").splitlines()[-1])
    ok("train", *suggested[3:], "hydra.run.dir=next", "trainer.max_steps=1", "trainer.precision=32-true")
    assert result_of("next")["scores"]["base"]["test"] == pytest.approx(found["metrics"])


def expected_negatives(scores, query, positive, ranks, ceiling, judge=None):
    """From a plain sort of the distinct documents."""
    order = sorted((at for at in DOCUMENTS if at != "twin"), key=scores[query].get, reverse=True)
    judged, wrong = (judge or scores)[query], [at for at in order[ranks] if QRELS[query].get(at, 0) <= 0]
    return [at for at in wrong if judged[at] < ceiling(judged[positive])][:3]


TRAINED = [(str(query), at) for query in SPLITS["train"] for at, grade in QRELS[str(query)].items() if grade > 0]


@pytest.mark.parametrize(
    ("arguments", "ranks", "ceiling"),
    [
        (["margin=null", "min_rank=4", "max_rank=7"], slice(3, 7), lambda score: 2),
        (["relative_margin=0.01"], slice(None), lambda score: score - 0.01 * abs(score)),
    ],
)
def test_mining_draws_from_the_whole_corpus_within_the_ranks_and_margins(
    ok, embedder, collection, arguments, ranks, ceiling
):
    without_the_empty_document()
    out = ok("mine", f"model={embedder}", collection, "output=mined.jsonl", *arguments)
    scores, rows = scores_of(embedder, DOCUMENTS), read_jsonl(Path("mined.jsonl"))
    expected = [expected_negatives(scores, query, positive, ranks, ceiling) for query, positive in TRAINED]
    assert [row.get("negative_text", []) for row in rows] == [[DOCUMENTS[at] for at in of] for of in expected]
    assert any(int(at) >= 30 for of in expected for at in of), "some that no query judges"
    assert "negative's rank" in out and "data.val=set data.test=set" in out


def test_an_empty_document_and_the_twin_of_a_positive_are_never_negatives(ok, embedder, collection):
    ok("mine", f"model={embedder}", collection, "output=mined.jsonl", "margin=null", "negatives=99")
    first = read_jsonl(Path("mined.jsonl"))[0]
    assert sorted(first["negative_text"]) == sorted(DOCUMENTS[str(at)] for at in range(2, 40))


def test_a_reranker_reorders_the_top_drops_false_negatives_and_stores_its_scores(ok, embedder, collection, checkpoint):
    without_the_empty_document()
    folder = checkpoint("cross_encoder")
    model, given = project.load(folder), [f"model={embedder}", collection, f"reranker={folder}", "dtype=float32"]
    logits = {
        key: dict(zip(DOCUMENTS, model.predict([(query, text) for text in DOCUMENTS.values()]).tolist(), strict=True))
        for key, query in QUERIES.items()
    }
    scores = scores_of(embedder, DOCUMENTS)
    ok("evaluate", *given, "top_k=9", "output=scores.json")
    run = {
        query: of | {at: 100 + logits[query][at] for at in sorted(of, key=of.get)[-9:]} for query, of in scores.items()
    }
    expected, found = by_trec_eval(run, "test"), json.loads(Path("scores.json").read_text())["metrics"]
    assert {key: found[key] for key in expected} == pytest.approx(expected) != by_trec_eval(scores, "test")

    assert "task.distillation=kl" in ok("mine", *given, "max_rank=12", "output=mined.jsonl")
    ok("mine", *given[:1], "data.path=mined.jsonl", *given[2:], "negatives=0", "output=again.jsonl")
    files = map(read_jsonl, map(Path, ("mined.jsonl", "again.jsonl")))
    for (query, positive), row, again in zip(TRAINED, *files, strict=True):
        negatives = expected_negatives(scores, query, positive, slice(12), lambda score: score, logits)
        assert row.get("negative_text", []) == [DOCUMENTS[at] for at in negatives]
        assert row["scores"] == pytest.approx([logits[query][at] for at in (positive, *negatives)], abs=1e-5)
        assert again["scores"] == pytest.approx(row["scores"], abs=1e-5)


def test_the_reranker_gets_the_commands_trust_and_says_itself_what_it_cut(ok, embedder, checkpoint, tmp_path):
    write_jsonl(tmp_path / "long.jsonl", [{"text": "a red circle " * 300}])
    given = [f"model={embedder}", f"reranker={checkpoint('cross_encoder')}", "corpus=long.jsonl", "query=red"]
    for trust in (False, True):
        with mock.patch.object(reranking, "reranker_spec", wraps=reranking.reranker_spec) as made:
            assert "1 pair(s) was cut to fit the reranker's" in ok(
                "search", *given, *["trust_remote_code=true"] * trust
            )
        assert made.call_args.args[1] is trust


def test_two_ranks_evaluate_and_mine_as_one_does(ok, embedder, collection, checkpoint):
    given = [f"model={embedder}", collection, f"reranker={checkpoint('cross_encoder')}", "trainer.accelerator=cpu"]
    for ranks in (1, 2):
        ok("evaluate", *given, "top_k=3", f"trainer.devices={ranks}", f"output={ranks}.json")
        ok("mine", *given, "max_rank=4", "margin=null", f"trainer.devices={ranks}", f"output={ranks}.jsonl")
    one, two = (json.loads(Path(f"{ranks}.json").read_text()) for ranks in (1, 2))
    assert two == one | {"metrics": pytest.approx(one["metrics"])} and one["documents"] == 42
    mined = read_jsonl("1.jsonl")
    assert read_jsonl("2.jsonl") == [row | {"scores": pytest.approx(row["scores"], abs=1e-5)} for row in mined]
    assert all(row["negative_text"] for row in mined)


def test_mistakes_get_one_message(refused, embedder, collection):
    model = f"model={embedder}"
    assert "Add reranker=" in refused("evaluate", model, collection, "top_k=5")
    assert "Add 20 to task.cutoffs" in refused("train", collection, "task.metric=ndcg_at_20")
    assert "Raise max_rank" in refused("mine", model, collection, "output=a.jsonl", "min_rank=9", "max_rank=3")
    assert "Mine each set" in refused("mine", model, "data.sets.a.path=set", "output=a.jsonl")
