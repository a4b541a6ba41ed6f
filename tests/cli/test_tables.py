"""The commands say what they read, and take the options that settle an unclear table."""

import json

import pandas as pd
import pytest

from tests.explain.birds import NAMES
from tests.models import TABLE, TEST, TRAIN, fit

QUICK = "--epochs", 1, "--set", "calibrated=false"


def spectra(data):
    return pd.DataFrame(data.x, columns=range(400, 520, 10)).assign(batch_id=7)


@pytest.mark.parametrize("method", ["gcm-cf", "open-set"])
def test_chosen_columns_are_trained_on_and_found_again(run, tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("a.csv")
    for name, data in [("train.csv", TRAIN), ("test.csv", TEST)]:
        spectra(data).assign(label=[NAMES[n] for n in data.labels]).to_csv(name)
    own = ("--attributes", "a.csv", *QUICK) if method == "gcm-cf" else ("--epochs", 1)
    train = "train", "train.csv", "--out", "m", "--method", method, *own
    status, _, err = run(*train, "--columns", "400:490, batch_id")
    assert status == 0
    assert "train.csv: read 132 samples of 11 features; line 1 is the header" in err
    assert "left out column '500': not among the given columns" in err
    status, out, err = run("evaluate", "m", "test.csv", "--json")
    assert status == 0, err
    assert json.loads(out)["baselines"]
    assert "left out column '510': not one of the model's" in err


def test_unclear_first_row_is_refused_in_one_line_until_a_flag_settles_it(
    run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    fit("gcm-cf").save("m")
    spectra(TEST).iloc[:, :12].to_csv("x.csv", index=False)
    status, _, err = run("predict", "m", "x.csv", "--out", "p.csv")
    assert (status, err.count("\n"), "--header or --no-header" in err) == (1, 1, True)
    for flag, rows in [("--header", 36), ("--no-header", 37)]:
        assert run("predict", "m", "x.csv", "--out", "p.csv", flag)[0] == 0
        assert len(pd.read_csv("p.csv")) == rows
    assert len(json.loads(run("explain", "m", "x.csv", "--json", "--header")[1])) == 36
