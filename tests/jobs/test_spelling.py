"""Messages name options as their reader would pass them, and what they advise can be pasted."""

import ast
import json
import pickle
import re
import shlex
import tomllib
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tileknn
from tests.commands import blobs, cli, refusal, summary, write_blobs, write_table
from tileknn import InputError, KNeighborsClassifier, NearestNeighbors
from tileknn.jobs.settings.options import OPTIONS, spelled
from tileknn.jobs.settings.spelling import in_job_file, in_python, on_command_line, spelling
from tileknn.marks import MARK, as_typed, in_quotes
from tileknn.storage.readers.arrays.raw_array import TooLittleMemoryError

pytestmark = pytest.mark.usefixtures("here")

ROOT = Path(__file__).parents[2]
FLAG = re.compile(r"(?<![\w-])(--[a-z{][a-z{}-]*|-[kop])(?![\w-])")
X, Y = blobs(30, 3)


def keywords(text):
    call = ast.parse(f"f({text})").body[0].value
    return {one.arg: ast.literal_eval(one.value) for one in call.keywords}


def raised(function, *arguments, **options):
    with pytest.raises(InputError) as error:
        function(*arguments, **options)
    return str(error.value)


@pytest.mark.parametrize(
    ("marked", "python", "toml"),
    [
        ("`--bad-rows skip`", 'bad_rows="skip"', 'bad_rows = "skip"'),
        ("`-k 3`", "k=3", "k = 3"),
        ("`-k 1,2,4`", "k=[1, 2, 4]", "k = [1, 2, 4]"),
        ("`--radius 1e-06`", "radius=1e-06", "radius = 1e-06"),
        ("`--max-rmse 0.5`", "max_rmse=0.5", "max_rmse = 0.5"),
        ("`--memory 461MB`", 'memory="461MB"', 'memory = "461MB"'),
        ("`--overwrite`", "overwrite=True", "overwrite = true"),
        ("`--no-header`", "header=False", "header = false"),
        ("`--from`", "from_=", "'from'"),
        ("`-o near.zarr`", 'output="near.zarr"', 'output = "near.zarr"'),
        ("`--features lat`", 'features=["lat"]', 'features = ["lat"]'),
        ("`--label 1.50`", 'label="1.50"', 'label = "1.50"'),
        ('`--id "n"` `--overwrite`', 'id="n", overwrite=True', 'id = "n" and overwrite = true'),
        ("`--append` is 'x'", "append is 'x'", "'append' is 'x'"),
        ("`--accept a.csv`", "--accept a.csv", "--accept a.csv"),
    ],
)
def test_each_kind_of_option(marked, python, toml):
    assert on_command_line(marked) == marked.replace("`", "")
    assert (in_python(marked), in_job_file(marked)) == (python, toml)


@given(st.lists(st.text("ab1 ,.'\"`$\\-é\t\n{", max_size=6), min_size=1, max_size=3), st.booleans())
def test_any_names_survive_as_a_value(names, always_quoted):
    marked = f"`--drop {(in_quotes if always_quoted else as_typed)(*names)}`"
    assert keywords(in_python(marked)) == tomllib.loads(in_job_file(marked)) == {"drop": names}
    if not set("$`") & set("".join(names)):  # shlex leaves the backslash that a shell needs before these.
        assert shlex.split(on_command_line(marked)) == ["--drop", ",".join(n.replace(",", "") for n in names)]


def test_a_shell_runs_nothing_of_a_name():
    assert on_command_line(f"`--id {in_quotes('$a `b`')}`") == r'--id "\$a \`b\`"'


@pytest.mark.parametrize("name", ["--label", "`--label`", "it's `-k 3` or", '5" `nail`, flat'])
def test_a_column_keeps_its_name_and_the_advice_to_drop_it_works(name):
    frame = pd.DataFrame({"x": np.arange(20.0) ** 2, name: [None] * 20})
    message = raised(tileknn.search, frame, k=1)
    assert f"Column {name!r} is missing in every row" in message
    advice = re.search(r"run again with (.*)\.", message)[1]
    assert tileknn.search(frame, k=1, **keywords(advice)).indices.ravel().tolist() == [1, *range(19)]


def test_a_path_keeps_its_backticks():
    assert "a `--b` c.csv" in raised(tileknn.search, "a `--b` c.csv")
    assert "a `--b` c.csv" in refusal("search 'a `--b` c.csv' -o out.csv")


def test_one_error_in_every_spelling():
    write_table("t.csv", a=[1, 2, "inf", 4], b=[0, 5, 1, 1])
    Path("job.toml").write_text('command = "search"\ntrain = "t.csv"\noutput = "o.csv"\nk = 1')
    assert refusal("search t.csv -k 1 -o o.csv").endswith("out with --bad-rows skip.")
    assert raised(tileknn.search, "t.csv", k=1).endswith('out with bad_rows="skip".')
    assert refusal("run job.toml").endswith('out with bad_rows = "skip".')
    assert json.loads(Path("job.log.jsonl").read_text())["error"].endswith('out with bad_rows = "skip".')
    rows = da.from_array(pd.read_csv("t.csv").to_numpy())
    assert raised(NearestNeighbors(1).fit(rows).kneighbors).endswith("NaN or infinity. Mend the row.")


def test_a_stored_warning_and_gate_are_spelled_for_whoever_repeats_the_job(caplog):
    write_blobs("t.csv", 60, price=lambda price: 1000 * price)
    write_blobs("q.csv", 30, seed=1, price=lambda price: 1000 * price)
    line = "predict t.csv q.csv --label kind --min-accuracy 1 -o out.zarr --report page.html"

    def check(messages, scale, gate):
        warning, tripped = messages
        assert warning.endswith(f"use {scale}.") and tripped.endswith(f"is below {gate}.")

    options = {"label": "kind", "min_accuracy": 1, "output": "out.zarr", "report": "page.html"}
    first = tileknn.predict("t.csv", "q.csv", **options).summary
    check(first["warnings"], 'scale="standard"', "min_accuracy=1")
    check(caplog.messages, 'scale="standard"', "min_accuracy=1")
    caplog.clear()
    again = summary(line, 3)
    assert again["already_done"]
    check(again["warnings"], "--scale standard", "--min-accuracy 1")
    check(caplog.messages, "--scale standard", "--min-accuracy 1")
    assert "is below --min-accuracy 1." in Path("page.html").read_text("utf-8")
    assert "is below --min-accuracy 1." in cli("info out.zarr").stdout


def test_an_inbox_names_keys_but_the_flags_of_run_stay_flags(caplog):
    write_blobs("t.csv", 60)
    write_blobs("inbox/a.csv", 30, seed=1)
    write_table("inbox/b.csv", a=["inf"], b=[0], price=[1])
    Path("job.toml").write_text(
        'train = "t.csv"\nquery = "inbox/*.csv"\noutput = "out/{stem}.csv"\nlabel = "kind"\nmin_accuracy = 1'
    )
    shown = cli("run job.toml", 2).stdout
    logged, told = json.loads(Path("job.log.jsonl").read_text())["files"], " ".join(caplog.messages)
    for text in (shown, told, " ".join([*logged[0]["warnings"], logged[1]["error"]])):
        assert "is below min_accuracy = 1." in text and 'out with bad_rows = "skip".' in text
    assert "output with --accept, or try a new model with --rescore." in told


def test_a_report_with_unmarked_gates_is_not_made_again():
    write_blobs("t.csv", 60)
    write_blobs("q.csv", 30, seed=1)
    line = "predict t.csv q.csv --label kind --min-accuracy 1 -o out.csv --report page.html"
    summary(line, 3)
    (record,) = Path().glob("*page.html?*")
    assert "`--min-accuracy 1`" in record.read_text()
    record.write_text(record.read_text().replace("`", ""))  # As release 0.2.0 wrote it.
    assert summary(line, 3)["already_done"]


def test_a_chunk_that_is_too_large_is_spelled_after_pickling():
    with pytest.raises(InputError, match="Raise memory=, or"), spelling(in_python):
        raise pickle.loads(pickle.dumps(TooLittleMemoryError("a.zarr", 2**30, 2**20)))


def test_the_reasons_of_a_schema():
    schema = tileknn.search(pd.DataFrame(X, columns=list("abc")), drop="c", dry_run=True).summary["schema"]
    assert schema[-1] == {"name": "c", "use": "left out", "reason": "named in drop="}


def test_what_is_read_later_fails_in_python_too():
    assert "Remove dry_run=True to" in raised(tileknn.search(X, k=1, dry_run=True).to_xarray)


@pytest.mark.parametrize(
    ("estimator", "rows", "ending"),
    [
        (NearestNeighbors(0), X, "n_neighbors is 0, but must be a whole number from 1 to 10000."),
        (NearestNeighbors(n_jobs=9999), X, "n_jobs is 9999, but must be a whole number from 1 to 4096."),
        (NearestNeighbors(memory="10MB"), X, 'MB".'),
        (NearestNeighbors(metric="correlation"), 0 * X, "has no correlation distance. Mend the row."),
        (NearestNeighbors(metric="haversine"), X, "has 3. Give only those two."),
        (NearestNeighbors(), np.full((30, 2), 2**60 + 1), "otherwise subtract an offset from it."),
        (KNeighborsClassifier(metric="ip", weights="distance"), X, 'Use weights="softmax" or uniform.'),
    ],
)
def test_an_estimator_names_its_parameters_and_advises_no_option(estimator, rows, ending):
    message = raised(lambda: estimator.fit(rows, Y).kneighbors())
    assert message.endswith(ending) and not FLAG.search(message)
    assert set(re.findall(r"(\w+)=", message)) <= estimator.get_params().keys()


def test_a_radius_that_is_too_large_is_not_answered_with_n_neighbors():
    message = raised(NearestNeighbors(radius=99).fit(blobs(200_000, 2)[0]).radius_neighbors)
    assert re.fullmatch(
        r"radius=99 would .* Use a radius below \S+, which leaves a query about \d+\.", message
    )


def texts_in(node):
    """The strings under a node, with {} for what is filled in. Docstrings and help are no messages."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, ast.Call) and re.fullmatch(r"_option|typer\.\w+", ast.unparse(node.func)):
        return
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.lineno, node.value
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.JoinedStr):
        children = [one for one in node.values if isinstance(one, ast.FormattedValue)]
        yield node.lineno, "".join(hole(one.value) if one in children else one.value for one in node.values)
    for child in children:
        yield from texts_in(child)


def hole(value):
    return "--{}" if re.match(r"(spelled|query_option|[\w.]+\.option)\(", ast.unparse(value)) else "{}"


def test_every_option_in_a_message_is_marked_and_exists():
    flags = {*map(spelled, OPTIONS), "-o", "--no-header", "--accept", "--rescore", "--verify", "--json"}
    only_on_the_command_line = [*ROOT.glob("jobs/cli/*.py"), ROOT / "jobs/commands/demo.py"]
    no_messages = {"dask worker --memory-limit {}", "named in --keep"}
    marked, faults = 0, []
    for file in (file for layer in ("jobs", "pipeline", "storage") for file in ROOT.glob(f"{layer}/**/*.py")):
        if file in only_on_the_command_line:
            continue
        for line, text in texts_in(ast.parse(file.read_text("utf-8"))):
            if text in no_messages or text == "--":
                continue
            is_known = all(flag in flags or "{" in flag for flag in FLAG.findall(text))
            # A flag alone, or with a placeholder such as NAME, is on its way into a message.
            is_passed_on = re.fullmatch(rf"{FLAG.pattern}( [A-Z/]+)?", text)
            outside, marks = MARK.subn(
                lambda mark: "" if mark["flag"] else mark[0], re.sub(r"`--[a-z-]*\{\w*\}", "`--any", text)
            )
            marked += marks
            if not is_known or (FLAG.search(outside) and not is_passed_on):
                faults.append(f"{file.relative_to(ROOT)}:{line}: {text}")
    assert faults == [] and marked > 150
