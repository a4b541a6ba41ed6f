import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ttest_rel

import pyzsl
from pyzsl._compare.runs import Runner
from pyzsl.zeroshot import _preprocessing, _selection
from tests.zeroshot.world import PINS, dataset

DATA = dataset()
SCORES = ["zsl_top1", "unseen", "seen", "harmonic", "ausuc", "gate_auroc"]
TABLE = {"vary": {"generator_rate": [0.001, 0.02], "k": [1, 5]}, "epochs": 1}
QUICK = {"epochs": 1, "settings": PINS | {"recipe": "gentle"}, "baselines": False}


def counted(patch, owner, name):
    calls, original = [], getattr(owner, name)
    patch.setattr(owner, name, lambda *a, **k: (calls.append(a), original(*a, **k))[1])
    return calls


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    with pytest.MonkeyPatch.context() as patch:
        searches = counted(patch, _preprocessing, "_initial")
        trainings = counted(patch, _selection, "GenerativeTrainer")
        table = pyzsl.compare(DATA, seeds=3, out=folder, **TABLE)
    return table, folder, len(searches), [own[0].key for own in trainings]


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made[1], tmp_path / "table")


@pytest.mark.slow
class TestATable:
    def test_work_is_shared(self, made):
        assert (made[2], made[3].count("final")) == (1, 2 * 3)

    def test_rows_differ_only_in_what_was_varied(self, made):
        settings = pd.DataFrame([own["protocol"]["settings"] for own in made[0].records])
        assert [*settings.columns[settings.nunique() > 1]] == ["generator_rate", "k"]
        assert settings[["recipe", *PINS]].isin(["auto", None]).sum().sum() == 0

    def test_the_files_have_every_run_and_the_statistics_are_scipys(self, made):
        runs, table, gaps = (
            pd.read_csv(made[1] / f"{n}.csv") for n in ("runs", "table", "differences")
        )
        assert runs[["generator_rate", "k", "seed"]].to_numpy().tolist() == [
            [rate, k, seed] for rate in (0.001, 0.02) for k in (1, 5) for seed in range(3)
        ]
        first, _, third, _ = runs["ausuc"].to_numpy().reshape(4, 3)
        assert table.loc[2, ["ausuc", "ausuc_std"]].tolist() == pytest.approx(
            [third.mean(), third.std(ddof=1)]
        )
        gap = gaps[(gaps["row"] == table["row"][2]) & (gaps["score"] == "ausuc")].iloc[0]
        assert (gap["low"], gap["high"]) == pytest.approx(
            ttest_rel(third, first).confidence_interval()
        )
        cell = f"{third.mean():.1f} ± {third.std(ddof=1):.1f}"
        assert cell in str(made[0])
        assert cell in (made[1] / "table.md").read_text("utf-8")
        latex = (made[1] / "table.tex").read_text("utf-8")
        assert cell.replace("±", r"$\pm$") in latex
        assert latex.isascii()
        assert latex.count("_") == latex.count(r"\_") > 0

    def test_a_run_and_the_baselines_are_those_of_train_and_evaluate(self, made, run, tmp_path):
        DATA.save(data := tmp_path / "data.npz")
        file = next(own for own in (made[1] / "runs").iterdir() if "seed-2" in own.name)
        assert run("train", data, "--config", file, "--out", tmp_path / "m")[0] == 0
        found, record = (
            json.loads(run("evaluate", tmp_path / "m", data, "--json")[1]),
            json.loads(file.read_text()),
        )
        assert [found[name] for name in SCORES] == [record[name] for name in SCORES]
        for name in "split", "settings", "seed":
            assert found["protocol"][name] == record["protocol"][name]
        baselines = pyzsl.evaluate(
            pyzsl.GCMCF(epochs=1, settings=QUICK["settings"]).fit(DATA), DATA
        )["baselines"]
        assert made[0].summary.loc["ESZSL", SCORES].to_dict() == baselines["eszsl"]

    def test_it_goes_on_and_more_seeds_add(self, made, folder, monkeypatch):
        next((folder / "runs").glob("*seed-1.json")).unlink()
        monkeypatch.setattr(_preprocessing, "_initial", None)
        monkeypatch.setattr(Runner, "baselines", None)
        runs = counted(monkeypatch, Runner, "run")
        table = pyzsl.compare(DATA, seeds=[1, 7], out=folder, **TABLE)
        assert [own[2] for own in runs] == [1, 7, 7, 7, 7]
        pd.testing.assert_frame_equal(
            table.runs[table.runs["seed"] < 7].reset_index(drop=True), made[0].runs
        )
        fewer = pyzsl.compare(
            DATA, seeds=1, out=folder, epochs=1, vary={"k": [np.int64(1)], "generator_rate": [0.02]}
        )
        assert (len(runs), len(fewer.runs), len(pd.read_csv(folder / "runs.csv"))) == (5, 4, 16)

    def test_the_order_of_the_options_and_of_the_test_samples_does_not_count(self, folder):
        vary, data = {"k": [1], "generator_rate": [0.001]}, replace(DATA, test=DATA.test[::-1])
        table = pyzsl.compare(data, seeds=4, out=folder, epochs=1, vary=vary, baselines=False)
        assert table.summary["seeds"].to_dict() == {"GCM-CF, k=1, generator_rate=0.001": "0 1 2 3"}

    @pytest.mark.parametrize(
        ("data", "changes", "message"),
        [
            (replace(DATA, test=DATA.test[1:]), {}, "digest of the data"),
            (DATA, {"epochs": 2}, "epochs is 1, and now it is 2"),
            (DATA, {"settings": {"kl_weight": 2}}, "kl_weight is None"),
        ],
    )
    def test_another_table_is_refused(self, folder, data, changes, message):
        with pytest.raises(ValueError, match=message):
            pyzsl.compare(data, out=folder, **TABLE | changes)


@pytest.mark.slow
def test_rows_say_how_they_used_the_test_samples(run, tmp_path):
    DATA.save(data := tmp_path / "data.npz")
    pins = [
        f"--set={name}={value}"
        for name, value in (PINS | {"recipe": "gentle", "synthetic": 40}).items()
    ]
    rows = ["--row", "transductive=true", "--row", "method=tf-vaegan,protocol=published"]
    code, out, _ = run(
        "compare",
        data,
        "--seeds",
        1,
        "--epochs",
        1,
        *pins,
        *rows,
        "--out",
        tmp_path / "t",
        "--json",
    )
    summary = json.loads(out)["summary"]
    assert (code, [own["test_samples_used_for"] for own in summary]) == (
        0,
        ["scoring only", "unlabeled training", "choice of the epoch", *["scoring only"] * 2],
    )
    assert [own["transductive"] for own in summary] == [False, True, False, False, False]
    assert "choice of the epoch" in (tmp_path / "t" / "table.tex").read_text()


@pytest.mark.slow
def test_an_interrupted_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    whole, original = pyzsl.compare(DATA, seeds=1, **QUICK), _selection.GenerativeTrainer

    def stopping(stage, *others):
        if stage.key == "final":
            raise KeyboardInterrupt
        return original(stage, *others)

    with monkeypatch.context() as patch:
        patch.setattr(_selection, "GenerativeTrainer", stopping)
        with pytest.raises(KeyboardInterrupt):
            pyzsl.compare(DATA, seeds=1, out=tmp_path, **QUICK)
    trainings = counted(monkeypatch, _selection, "GenerativeTrainer")
    assert pyzsl.compare(DATA, seeds=1, out=tmp_path, **QUICK).records == whole.records
    assert (len(trainings), len([*(tmp_path / "runs").iterdir()])) == (1, 1)


@pytest.mark.slow
def test_without_test_samples_the_scores_are_held_out_ones():
    table = pyzsl.compare(replace(DATA, test=[]), seeds=1, **QUICK | {"baselines": True})
    assert set(table.summary["test_samples_used_for"]) == {"settings, calibration"}
    assert "held-out training classes" in table.caption
    np.testing.assert_array_equal(table.summary["ausuc"], table.summary["held_out_ausuc"])


@pytest.mark.slow
def test_learned_features_bring_their_own_baselines():
    settings = {"feature_encoder": "adapter"}
    table = pyzsl.compare(DATA, seeds=2, epochs=1, settings=settings, vary={"k": [1, 3]})
    assert table.summary["method"].tolist() == ["gcm-cf", "gcm-cf", "embeddings", "kernel_ridge"]
    assert set(table.summary["seeds"]) == {"0 1"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vary", "contrastive_wieght=0,1"], "did you mean 'contrastive_weight'"),
        (["--vary", "k=1,x"], "k must be"),
        (["--vary", "k=1,,2"], "NAME=VALUE,VALUE"),
        (["--vary", "seed=1,2"], "--seeds"),
        (["--row", "k"], "--row takes"),
        (["--row", "transductive=maybe"], "true or false"),
        (["--method", "open-set"], "method must be"),
        (["--method", "tf-vaegan", "--vary", "recipe=free"], "recipe applies"),
        (["--method", "tf-vaegan", "--set", "recipe=bogus"], "recipe applies"),
        (["--set", "preset=cub"], "argument of its own"),
        (["--set", "unlabeled_weight=0", "--row", "transductive=true"], "unlabeled_weight above 0"),
        (
            [f"--vary={name}=1,2,3,4,5,6" for name in ("k", "epochs", "negatives", "synthetic")],
            "limit",
        ),
    ],
)
def test_a_mistake_is_found_before_any_run(run, tmp_path, arguments, message):
    DATA.save(data := tmp_path / "data.npz")
    code, _, error = run("compare", data, *arguments, "--out", tmp_path / "t")
    assert (code, message in error, (tmp_path / "t").exists()) == (1, True, False)


def test_a_users_own_table_is_never_replaced(tmp_path):
    (tmp_path / "table.tex").write_text("mine")
    with pytest.raises(FileExistsError, match=r"table\.tex"):
        pyzsl.compare(DATA, out=tmp_path)
    assert [own.name for own in tmp_path.iterdir()] == ["table.tex"]


@pytest.mark.slow
def test_the_caption_tells_what_was_given_from_what_the_runs_used():
    table = pyzsl.compare(
        DATA, seeds=1, epochs=1, settings={"recipe": "free", "ridge": 7}, baselines=False
    )
    given, chosen = table.caption.split("Set once")
    assert ("ridge=7" in given, "ridge" in chosen, "shrinkage=1," in chosen) == (True, False, True)


@pytest.mark.slow
def test_a_baselines_held_out_score_is_paired_with_its_own_folds():
    settings = {"gate": "prototypes", "recipe": "gentle"}
    table = pyzsl.compare(replace(DATA, test=[]), seeds=3, epochs=1, settings=settings)
    gap = table.differences.set_index(["row", "score"]).loc["Kernel-ridge prototypes", "zsl_top1"]
    assert (gap["difference"], np.isnan(gap["low"])) == (0, True)


@pytest.mark.slow
def test_a_run_that_diverges_is_counted_and_the_others_go_on(tmp_path):
    arguments = QUICK | {"vary": {"generator_rate": [1e9, 1e-3]}, "epochs": 2, "baselines": True}
    with pytest.warns(UserWarning, match="diverged"):
        table = pyzsl.compare(DATA, seeds=2, out=tmp_path, **arguments)
    assert table.summary["diverged"].tolist() == [2, 0, 0, 0]
    assert table.runs["harmonic"].isna().tolist() == [True, True, False, False]
    assert "Diverged runs" in (tmp_path / "table.md").read_text("utf-8")


@pytest.mark.slow
def test_a_row_without_folds_does_not_choose_for_the_others():
    arguments = {"seeds": 1, "epochs": 1, "settings": {"feature_encoder": "adapter"}}
    one, other = (
        pyzsl.compare(DATA, vary={"calibrated": order}, **arguments).runs.set_index("calibrated")
        for order in ([False, True], [True, False])
    )
    pd.testing.assert_frame_equal(one.sort_index(), other.sort_index())
