"""Small files are scored together, and each row still belongs to its own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from jobs import columns_of, small_model, write_csv, write_table

from vaeber.batch import ReadOptions, score_files
from vaeber.batch.parts import Parts


def test_they_share_one_part_and_keep_their_ids_and_places(model, x, monkeypatch):
    x[[17, 41]] = [[30], [20]]
    ids, saved, save = [f"row {k}" for k in range(50)], [], Parts.save
    monkeypatch.setattr(Parts, "save", lambda *all: saved.append(save(*all)))
    files = [write_table(f"{k}.parquet", x[k : k + 5], id=ids[k : k + 5]) for k in range(0, 50, 5)]
    summary = score_files(model, files, "out.csv", read=ReadOptions(ids=["id"]), top=2)
    assert len(saved) == 1
    written = columns_of("out.csv")
    assert written["id"] == ids
    np.testing.assert_allclose(written["elbo"], model.elbo(x).elbo_per_point, 1e-6)
    places = [(Path(row["file"]).name, row["row"], row["ids"]["id"]) for row in summary["top"]]
    assert places == [("15.parquet", 2, "row 17"), ("40.parquet", 1, "row 41")]


def test_a_refused_row_names_its_own_file():
    for k in range(3):
        np.save(f"{k}.npy", np.eye(3) + 5 * (k == 1) * (np.arange(3) == 2)[:, None])
    with pytest.raises(ValueError, match=r"1\.npy holds 5\.0 at row 2"):
        score_files(small_model(likelihood="bernoulli"), ["0.npy", "1.npy", "2.npy"])


@pytest.mark.native
def test_a_forked_child_can_read_text_too(model, x):
    pytest.importorskip("duckdb")
    write_csv("x.csv", x)
    script = """if True:
        import os, sys
        from vaeber.batch import score_files
        score_files("m.safetensors", "x.csv")
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        score_files("m.safetensors", "x.csv")
    """
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True, timeout=60)
