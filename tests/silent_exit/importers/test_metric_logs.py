import gzip
import json
import struct

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event

from silent_exit.errors import InvalidInputError
from silent_exit.importers import LogLayout, extract_histories, read_tables, sources
from silent_exit.importers.cells import parse_numbers
from silent_exit.records.storage import Location

PAIRS = [(990, 0.125), (1000, 0.0), (1010, 0.5), (1020, 0.0625)]
ROWS = [{"step": step, "rate": rate} for step, rate in PAIRS]
BODY = "990,0.125\n1000,0.0\n1010,0.5\n1020,0.0625\n"
CSV = "step,rate\n" + BODY
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def read_log(path, metric="rate", **layout):
    histories = extract_histories(read_tables(Location.of(path)), metric, LogLayout(**layout))
    return {run.run: list(zip(run.steps.tolist(), run.values.tolist(), strict=True)) for run in histories}


def write_log(directory, content):
    (directory / "log.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / "log.txt"


EQUIVALENT_LOGS = {
    "clean": CSV,
    "semicolons and decimal commas": CSV.replace(",", ";").replace(".", ","),
    "tabs": CSV.replace(",", "\t"),
    "aligned with spaces": CSV.replace(",", "    ").replace("990", " 990"),
    "space after commas": 'step, rate, note\n990, 0.125, "a, b"\n1000, 0.0,\n1010, 0.5,\n1020, 0.0625,\n',
    "byte-order mark and CRLF": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "doubled carriage returns": CSV.replace("\n", "\r\r\n"),
    "UTF-16": CSV.encode("utf-16"),
    "title in Windows-1252": ("Résumé, run 3\n\n" + CSV).encode("cp1252"),
    "padded title": "Training log,\nExported,2025\n,\n" + CSV,
    "Excel's separator line": "sep=;\n" + CSV.replace(",", ";"),
    "units row": "step,rate\ncount,share\n" + BODY,
    "numpy's header": "# step rate\n" + BODY.replace(",", " "),
    "comments": "# seed: 3, lr: 1e-4, steps: 4\n" + CSV.replace("1010", "# resumed, after, a crash\n1010"),
    "total row": CSV + "Total,0.6875\n",
    "capitals": " Step , Rate \n" + BODY,
    "trailing separators": "step,rate\n" + BODY.replace("\n", ",\n"),
    "pandas' index": ",step,rate\n" + "".join(f"{index},{line}\n" for index, line in enumerate(BODY.split())),
    "blank cells and rows": "step,rate\n980,\n\n985,null\n987,N/A\n" + BODY + ",\n",
    "percent signs": "step,rate\n990,12.5%\n1000,0%\n1010,50 %\n1020,6.25%\n",
    "percent in the header": "step,rate (%)\n990,12.5\n1000,0\n1010,50\n1020,6.25\n",
    "thousands": 'step,rate\n990,0.125\n"1,000",0\n"1,010",.5\n"1,020",6.25e-2\n',
    "German thousands": "step;rate\n990;0,125\n1.000;0\n1.010;0,5\n1.020;0,0625\n",
    "steps as floats": "step,rate\n" + BODY.replace(",", ".0,"),
    "steps with three decimals": "step,rate\n" + BODY.replace(",", ".000,"),
    "NaN in a second row of a step": CSV + "1020,NaN\n",
    "restart that has not caught up": CSV.replace("0.0625", "0.9") + "1030,0.9\n1040,0.9\n1010,0.5\n1020,0.0625\n",
    "overlapping exports": "step,rate\n1000,0.0\n1010,0.5\n1020,0.0625\n990,0.125\n1000,0.0\n",
    "one row written again": CSV + "1000,0.0\n",
    "tensors": CSV.replace("0.5", "tensor(0.5)"),
    "newest first": "step,rate\n" + "\n".join(reversed(BODY.split())),
    "restart": "step,rate\n990,0.125\n1000,0.9\n1010,0.9\nstep,rate\n1000,0.0\n1010,0.5\n1020,0.0625\n",
    "restart from scratch": "step,rate\n990,0.9\n1000,0.9\n1010,0.9\n1020,0.9\n" + BODY,
    "every row twice": "step,rate\n" + "".join(f"{line}\n{line}\n" for line in BODY.split()),
    "no last line break": CSV.rstrip(),
    "last line truncated in the step": CSV + "10",
    "last line truncated in the value": CSV + "1030,0.",
    "last cell truncated, and it is the step": "rate,step\n" + "".join(f"{r},{s}\n" for s, r in PAIRS) + "0.9,10",
    "one row per metric": "step,tag,value\n" + "".join(f"{s},rate,{r}\n{s},loss,3\n" for s, r in PAIRS),
    "prefixes": "_step,train/global_step,train/rate\n" + "".join(f"{s // 10},{s},{r}\n" for s, r in PAIRS),
    "gzip": gzip.compress(CSV.encode()),
    "JSON lines": JSONL,
    "JSON lines, truncated": JSONL + '{"step": 1030, "ra',
    "JSON lines with NaN": '{"step": 990, "rate": NaN, "kl": -Infinity}\n\n' + JSONL,
    "JSON lines under a comment": "// run 3\n" + JSONL,
    "JSON lines with a settings line": '{"config": {"lr": 1}, "tags": [1, 2]}\n' + JSONL + '{"config": "done"}\n',
    "JSON lines with text numbers": JSONL.replace("0.5", '"0.5"'),
    "JSON lines, nested": "".join(json.dumps({"step": s, "data": {"rate": r}}) + "\n" for s, r in PAIRS),
    "trainer state": json.dumps({"log_history": [*ROWS, {"step": 1020, "train_runtime": 3.5}]}, indent=2),
    "trainer state on one line": json.dumps({"log_history": ROWS}),
    "JSON rows": json.dumps(ROWS),
    "JSON columns": json.dumps(pl.DataFrame(ROWS).to_dict(as_series=False)),
}


@pytest.mark.parametrize("content", EQUIVALENT_LOGS.values(), ids=EQUIVALENT_LOGS)
def test_a_log_variant_is_read_like_the_clean_log(tmp_path, content):
    assert read_log(write_log(tmp_path, content)) == {"log": PAIRS}


INVALID_LOGS = {
    "is empty": "",
    "header and no rows": "step,rate\n",
    "no header row": BODY,
    "Did you mean rates": CSV.replace("rate", "rates"),
    "may mean a/rate or b/rate": "step,a/rate,b/rate\n1,2,3\n",
    "'high' at step 1010": CSV.replace("0.5", "high"),
    "Line 4 of log.txt has more cells": CSV.replace("0.5", "0,5"),
    "decimals or thousands": 'step,rate\n1,"1,250"\n2,"2,500"\n',
    "must be an integer": CSV.replace("1010", "10.5"),
    "Add --by seed": "seed,step,rate\n" + "".join(f"{seed},{s},{r + seed}\n" for seed in (0, 1) for s, r in PAIRS),
    "several values at most steps": "step,rate\n" + "".join(f"{s},0\n{s},1\n" for s, _ in PAIRS),
    "run is blank at step 2": "run,step,rate\na,1,0\n,2,0\n",
    "Line 2 of log.txt is not a JSON object": JSONL.replace('1000, "rate": 0.0}', "10"),
    "Line 4 of log.txt is not a JSON object": JSONL.replace("0.0625}", "0.0625,}"),
    "ends in the middle": json.dumps({"log_history": ROWS}, indent=2)[:-20],
    "contains lists": '{"step": 0, "rate": [0, 1]}\n{"step": 1, "rate": [0, 1]}\n',
    "workbook": b"PK\x03\x04\x14\x00\x00\x00\x08\x00abc",
}


@pytest.mark.parametrize(("message", "content"), INVALID_LOGS.items(), ids=INVALID_LOGS)
def test_a_log_that_cannot_be_read_safely_is_rejected_with_the_cause(tmp_path, message, content):
    with pytest.raises(InvalidInputError, match=message):
        read_log(write_log(tmp_path, content))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("step,rate\n1.000,0.500\n2.000,0.250\n", [(1, 0.5), (2, 0.25)]),
        ("step,rate\n1.000,3\n2.000,4\n", [(1, 3), (2, 4)]),
        ("step;rate\n1,000;0,500\n2,000;0,250\n", [(1, 0.5), (2, 0.25)]),
        ("step;rate\n1.000;0,5\n2.000;0,25\n", [(1000, 0.5), (2000, 0.25)]),
        ('step,rate\n"1,000",0.5\n"2,000",0.25\n', [(1000, 0.5), (2000, 0.25)]),
        ("step;rate;kl\n1;990;0,5\n2;1.250;0,25\n", [(1, 990), (2, 1250)]),
        ("step;rate;kl\n1;1,250;0,5\n2;2,500;0,25\n", [(1, 1.25), (2, 2.5)]),
    ],
)
def test_a_mark_before_three_digits_is_read_as_the_rest_of_the_log_uses_it(tmp_path, content, expected):
    assert read_log(write_log(tmp_path, content)) == {"log": expected}


def test_a_timer_is_not_taken_for_the_step_or_for_the_requested_metric(tmp_path):
    path = write_log(tmp_path, "timing_s/step,timing_s/rate,train/rate\n61,3,0.5\n59,4,0.25\n")
    assert read_log(path) == {"log": [(0, 0.5), (1, 0.25)]}


def test_a_log_over_the_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 100)
    for content in (CSV * 10, gzip.compress(CSV.encode() * 10)):
        with pytest.raises(InvalidInputError, match="Export only"):
            read_log(write_log(tmp_path, content))


def test_runs_are_identified_by_the_specified_columns_or_by_run(tmp_path):
    log = write_log(tmp_path, "run,seed,step,rate\nb,10,0,0.5\na,2,0,0.25\nc,2,0,\nTotal,14,0,0.75\n")
    assert read_log(log) == {"a": [(0, 0.25)], "b": [(0, 0.5)], "c": []}
    assert list(read_log(log, by=["seed", "run"]))[:3] == ["2/a", "2/c", "10/b"]


@pytest.mark.parametrize("run", ["café", "µ", "×2", "−", "§§"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_run_names_are_decoded(tmp_path, run, encoding):
    content = "run,step,rate\n" + "".join(f"{run},{step},0.5\n" for step in range(300))
    assert list(read_log(write_log(tmp_path, content.encode(encoding)))) == [run]


def test_rows_are_counted_where_there_are_no_steps(tmp_path):
    assert read_log(write_log(tmp_path, "rate\n0,5\n0,25\n")) == {"log": [(0, 0.5), (1, 0.25)]}


def test_parquet_is_read(tmp_path):
    pl.DataFrame(ROWS).write_parquet(tmp_path / "log.parquet")
    assert read_log(tmp_path / "log.parquet") == {"log": PAIRS}


def test_a_tensorboard_directory_has_a_run_for_each_directory_of_events(tmp_path):
    for name, suffix, pairs in (("a", ".1", [*PAIRS[:2], (1010, 0.9)]), ("a", ".2", PAIRS[2:]), ("b/c", "", PAIRS[:1])):
        with SummaryWriter(str(tmp_path / name), filename_suffix=suffix) as writer:
            writer.add_text("train/note", "no scalar", 0)
            for step, rate in pairs:
                writer.add_scalar("train/rate", rate, step)
    event = Event(step=1000)
    event.summary.value.add(tag="train/rate", tensor={"dtype": 1, "tensor_content": struct.pack("<f", 0.0)})
    record = struct.pack("<QI", event.ByteSize(), 0) + event.SerializeToString() + bytes(4)
    with next((tmp_path / "b/c").iterdir()).open("ab") as file:
        file.write(record + record[:-9])
    assert read_log(tmp_path) == {"a": PAIRS, "b/c": PAIRS[:2]}


def test_a_trainers_directory_is_read_from_its_latest_checkpoint(tmp_path):
    for step, rows in ((90, ROWS[:1]), (100, ROWS)):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps({"log_history": rows}))
    assert read_log(tmp_path) == {tmp_path.name: PAIRS}


def test_in_a_study_a_stop_reason_that_is_omitted_is_zero(tmp_path):
    for name, text in (("free", '{"step": 0}\n{"step": 1, "exit_length": 0.5}\n'), ("begun", "")):
        (tmp_path / "runs" / name).mkdir(parents=True)
        (tmp_path / "runs" / name / "run.json").write_text("{}")
        (tmp_path / "runs" / name / "metrics.jsonl").write_text(text)
    assert (
        read_log(tmp_path, "exit_length")
        == read_log(tmp_path / "runs/free", "exit_length")
        == {"free": [(0, 0), (1, 0.5)]}
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_survive_any_locale(hundredths, marks):
    cells = [f"{number / 100:,.2f}".translate(str.maketrans(",.", marks)) for number in hundredths]
    numbers, unparsable = parse_numbers(pl.Series("rate", cells))
    assert numbers.to_list() == [number / 100 for number in hundredths]
    assert not unparsable.any()
