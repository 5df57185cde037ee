"""The `kernelwire` command."""

import json
import os
import pathlib
import sys
import zipfile

import numpy as np
import pytest

import kernelwire as kw
from kernelwire._command import main, progress
from support import TABLE, metric

INDICES = np.array([[0, 2], [3, 3]])
MEANS = TABLE[INDICES].mean(axis=1)


@pytest.fixture(scope="module")
def server():
    with kw.LocalServer(device="cpu") as server:
        yield server


@pytest.fixture
def command(server, tmp_path, monkeypatch, capsys):
    """Runs a line in a folder with table.npy and indices.npy, for its status, output and errors."""
    monkeypatch.setenv("KERNELWIRE_ADDRESS", server.address)
    monkeypatch.chdir(tmp_path)
    np.save("table.npy", TABLE)
    np.save("indices.npy", INDICES)
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_status_describes_the_server(command):
    status, output, _ = command("status")
    assert status == 0
    assert "backend             cpu" in output
    assert "gather_reduce" in json.loads(command("status --json")[1])["operations"]


def test_a_token_comes_from_the_environment(command, serve, tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text("alice 0123456789abcdef0123\n")
    line = f"status --json --address {serve('--token_file=tokens').address}"
    status, _, errors = command(line)
    assert (status, "token" in errors) == (1, True)
    monkeypatch.setenv("KERNELWIRE_TOKEN", "0123456789abcdef0123")
    assert json.loads(command(line)[1])["tenant"] == "alice"


@pytest.mark.parametrize(
    "arguments",
    [
        "table.npy indices.npy",
        "indices=indices.npy table=table.npy",
        "fortran.npy big-endian.NPY",
        "named.npz",
        "unnamed.npz",
        "named.npz:table [[0,2],[3,3]]",
        "table=one.npz indices=indices.npy --local",
    ],
)
def test_arrays_give_one_result_however_they_were_saved(command, arguments):
    np.save("fortran.npy", np.asfortranarray(TABLE.astype(">f4")))
    with open("big-endian.NPY", "wb") as file:
        np.save(file, INDICES.astype(">i4"))
    np.savez_compressed("named.npz", indices=INDICES, table=TABLE)
    np.savez("unnamed.npz", TABLE, INDICES)
    np.savez("one.npz", anything=TABLE)
    status, output, _ = command(f"run gather_reduce reduce=mean {arguments} -o out.npy")
    assert (status, output.splitlines()[0]) == (0, "out.npy: float32 [2, 3]")
    np.testing.assert_array_equal(np.load("out.npy"), MEANS)


def test_options_may_be_saved_beside_arrays_and_flags_may_come_anywhere(command):
    np.savez("job.npz", table=TABLE, reduce="mean", skip_zero_weights=False)
    assert command("run gather_reduce -o out.npy job.npz --timeout 60 indices=indices.npy")[0] == 0
    np.testing.assert_array_equal(np.load("out.npy"), MEANS)
    np.savez("scan.npz", points=[[0.0]], strengths=[2j], n_modes=(3,), eps=1e-9, isign=-1)
    assert command("run nufft1 scan.npz -o out.npy")[0] == 0
    np.testing.assert_allclose(np.load("out.npy"), [2j] * 3, 1e-8)
    assert command("load --seconds 0.01 nufft1 --concurrency 1 --resident scan.npz")[0] == 0
    for line in "run nufft1 scan.npz -o out.npy --timeot 1", "status extra":
        with pytest.raises(SystemExit, match="2"):
            command(line)


def test_a_list_of_arrays_is_files_with_commas(command):
    np.save("a,b.npy", TABLE)
    np.savez("twice.npz", x=2 * TABLE)
    for line, expected in {
        "stack table.npy,twice.npz:x,twice.npz axis=1": np.stack([TABLE, *[2 * TABLE] * 2], 1),
        "concatenate arrays=table.npy,table.npy": np.concatenate([TABLE] * 2),
        "gather_reduce_tables table.npy, indices.npy, reduce=mean": MEANS,
        "gather_reduce a,b.npy indices.npy reduce=mean": MEANS,
    }.items():
        assert command(f"run {line} -o out.npz")[0] == 0
        np.testing.assert_allclose(np.load("out.npz")["arr_0"], expected)
    status, _, errors = command("run stack table.npy table.npy -o out.npy")
    assert (status, "arrays is a list of arrays, such as A.npy,B.npy" in errors) == (1, True)


def test_a_files_name_may_have_an_equals_sign(command):
    np.save("lr=0.1.npy", 2 * TABLE)
    np.savez("lr=0.1.npz", x=3 * TABLE)
    np.save("x=1.npy", 4 * TABLE)
    np.save("x=table.npy", 5 * TABLE)
    for arguments, factor in {
        "sum lr=0.1.npy": 2,
        "sum x=lr=0.1.npy": 2,
        "sum lr=0.1.npz": 3,
        "sum lr=0.1.npz:x": 3,
        "sum x=1.npy": 4,
        "sum x=table.npy": 1,
        "sum ./x=table.npy": 5,
        "stack lr=0.1.npy,table.npy": 3,
    }.items():
        assert command(f"run {arguments} -o out.npy")[0] == 0
        assert np.load("out.npy").sum() == factor * TABLE.sum()


def test_infinities_and_nans_are_numbers(command):
    for arguments, expected in {
        "maximum table.npy inf": np.full_like(TABLE, np.inf),
        "maximum table.npy -inf": TABLE,
        "clip table.npy -inf 5": TABLE.clip(max=5),
        "maximum table.npy --timeout 60 -.5": TABLE,
        "negative [nan,-inf]": np.array([np.nan, np.inf]),
    }.items():
        assert command(f"run {arguments} -o out.npy")[0] == 0
        np.testing.assert_array_equal(np.load("out.npy"), expected, strict=True)


def test_a_word_in_a_files_place_is_named(command):
    for line, message in {
        "gather_reduce table indices.npy": "must be numbers, or a .npy or .npz file; try table.npy",
        "gather_reduce table.npy indices.npy weights=w": "weights is the word 'w'",
        "gather_reduce ./table indices.npy": "try ./table.npy",
        "gather_reduce table.npy {[1]}": "indices is the word '{[1]}'",
        "maximum table.npy infinite": "operands is the word 'infinite'",
        "tensor_product cross table.npy table.npy": "the word 'cross', but must be a .json file",
        "sum lr=0.2.npy": "but not lr, and there is no file lr=0.2.npy",
    }.items():
        status, _, errors = command(f"run {line} -o out.npy")
        assert status == 1
        assert message in errors


@pytest.mark.parametrize(
    ("whole", "damaged"),
    [
        (b"'<f4'", b"',f4'"),
        (b"'<f4'", b"()   "),
        (b"'descr'", b"['des']"),
        (b"'descr'", b"b'desc'"),
        (b"(4, 3), }" + b" " * 30, b"(4, " + b"9" * 31 + b"), }"),
    ],
)
def test_a_damaged_header_is_named(command, whole, damaged):
    content = pathlib.Path("table.npy").read_bytes().replace(whole, damaged)
    pathlib.Path("bad.npy").write_bytes(content)
    with zipfile.ZipFile("bad.npz", "w") as archive:
        archive.writestr("x.npy", content)
    for name in "bad.npy", "bad.npz:x":
        assert f"{name} is not a whole array" in command(f"run sum {name} -o out.npy")[2]


def test_a_value_of_the_wrong_kind_gets_a_message(command):
    for line in (
        "tensor_product table.npy table.npy table.npy",
        "attention table.npy table.npy table.npy scale=big",
        "reshape table.npy shape=None",
    ):
        status, _, errors = command(f"run {line} -o out.npy")
        assert (status, "table.npy, float32" in errors) == (1, True)


def test_bfloat16_and_several_results_go_through_files(command):
    np.save("ones.npy", np.ones((1, 1, 1, 8, 8), kw.bfloat16))
    line = "run triangle_attention" + " ones.npy" * 4 + " return_stats=true -o out"
    assert "3 results" in command(f"{line}.npy")[2]
    assert command(f"{line}.npz")[0] == 0
    with np.load("out.npz") as results:
        assert (results["arr_0"].view(kw.bfloat16) == 1).all()
        np.testing.assert_allclose(results["arr_1"], np.log(8), 1e-6)


def test_a_tensor_product_comes_from_json_as_windows_saves_it(command):
    product = {"irreps_in1": "1o", "irreps_in2": "1o", "irreps_out": "1e"}
    text = json.dumps(product | {"instructions": [[0, 0, 0, "uuu", False]]})
    pathlib.Path("cross.json").write_text(text, encoding="utf-16")
    assert command("run tensor_product cross.json [1.,0,0] [0,2.,0] -o out.npy")[0] == 0
    np.testing.assert_allclose(np.load("out.npy"), [0, 0, np.sqrt(2)])


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.npy indices.npy", "No such file or directory: 'missing.npy'"),
        ("empty.npy indices.npy", "empty.npy is not a whole array"),
        ("short.npy indices.npy", "short.npy is not a whole array"),
        ("objects.npy indices.npy", "objects.npy is not a whole array of numbers: Object arrays"),
        ("words.npy indices.npy", "words.npy is not a whole array of numbers: dtype <U1"),
        ("short.npz", "short.npz is not a .npz file, or is cut short"),
        ("damaged.npz", "damaged.npz:extra is not a whole array"),
        ("both.npz:tabel indices.npy", "both.npz has no array 'tabel', only ['table', 'extra']"),
        ("table=both.npz", "choose one with both.npz:ARRAY"),
        ("both.npz indices=indices.npy", "but not extra (both.npz:extra"),
        ("table.csv indices.npy", "table.csv must end in .npy"),
        ("flat.npy indices.npy", "\n  table is flat.npy, float32 [12]"),
        ("table.npy [[7]]", "indices[0, 0] is 7"),
        ("table.npy", "missing a required argument: 'indices'"),
        ("table.npy indices.npy reduce=median", "reduce is 'median'"),
    ],
)
def test_a_bad_argument_is_named_and_the_old_output_stays(command, arguments, message):
    np.savez("both.npz", table=TABLE, extra=TABLE)
    archive = pathlib.Path("both.npz").read_bytes()
    pathlib.Path("damaged.npz").write_bytes(archive.replace(b"extra", b"ExTrA", 1))
    np.save("objects.npy", np.array([Trap()]))
    np.save("words.npy", np.array(["a"]))
    np.save("flat.npy", TABLE.ravel())
    for name, source, size in (
        ("empty.npy", "table.npy", 0),
        ("short.npy", "table.npy", -1),
        ("short.npz", "both.npz", -30),
        ("out.npy", "table.npy", None),
    ):
        pathlib.Path(name).write_bytes(pathlib.Path(source).read_bytes()[:size])
    status, _, errors = command(f"run gather_reduce {arguments} -o out.npy")
    assert status == 1
    assert message in errors
    assert not os.path.exists("unpickled")
    np.testing.assert_array_equal(np.load("out.npy"), TABLE)


def test_a_wrong_operation_or_destination_is_named(command):
    assert "try gather_reduce" in command("run gather-reduce -o out.npy")[2]
    for path in "nowhere/out.npy", "out.txt":
        assert f"{path} must" in command(f"run gather_reduce table.npy indices.npy -o {path}")[2]


@pytest.mark.parametrize("form", ["run {} -o out.npy", "load {} --concurrency 1 --seconds 0.01"])
def test_a_refused_step_of_several_points_at_files_and_at_no_code(command, form):
    status, _, errors = command(form.format("stack table.npy,indices.npy"))
    message, *notes = errors.splitlines()
    assert (status, "(concatenate)" in message) == (1, True)
    assert notes == [
        "  arrays is table.npy, float32 [4, 3]",
        "  arrays is indices.npy, int64 [2, 2]",
    ]


@pytest.mark.parametrize(
    "form",
    [
        "run {} -o out.npy",
        "load {} --concurrency 1 --seconds 0.01",
        "load {} --concurrency 1 --seconds 0.01 --resident",
    ],
)
def test_a_long_transfer_shows_a_bar_on_a_terminal_only(command, monkeypatch, form):
    np.save("large.npy", np.ones((2048, 1024), np.float32))
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_DRAWS", 0)
    line = form.format("gather_reduce large.npy indices.npy")
    assert command(line)[2] == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert f"[{'#' * 30}] 8 of 8 MiB" in command(line)[2]


@pytest.mark.parametrize("job", ["", "gather_reduce table.npy indices.npy --resident"])
def test_a_sweep_reports_each_concurrency_and_plots_them(command, job):
    status, output, _ = command(f"load {job} --concurrency 1,4 --seconds 0.05 --json --plot a.svg")
    levels = list(map(json.loads, output.splitlines()))
    assert (status, [each["concurrency"] for each in levels]) == (0, [1, 4])
    for level in levels:
        assert level["jobs"] >= level["concurrency"]
        assert 0 < level["p50_ms"] <= level["p90_ms"] <= level["p99_ms"]
    assert "p99" in pathlib.Path("a.svg").read_text()


@pytest.mark.parametrize(
    ("job", "count"),
    [("stack big.npy,big.npy", 2), ("stack arrays=big.npy,", 1), ("pad big.npy widths.npy", 1)],
)
def test_a_resident_sweep_uploads_each_array_once(command, start, job, count):
    np.save("big.npy", big := np.ones(50_000, np.float32))
    np.save("widths.npy", [1, 2])
    gpu = start()
    flags = f"--resident --concurrency 2 --seconds 0.01 --address {gpu.server.address}"
    assert command(f"load {job} {flags}")[0] == 0
    assert metric(gpu, "transferred_bytes_total", direction="upload") == count * big.nbytes


def test_a_sweep_counts_refusals_and_fails(command, serve):
    address = serve("--streams=1", "--max_queued_jobs=1").address
    line = f"load sleep 0.2 --concurrency 8 --seconds 0.01 --json --address {address}"
    status, output, errors = command(line)
    assert (status, json.loads(output)["errors"] > 0) == (1, True)
    assert "queue" in errors


def test_the_default_connection_follows_the_environment(command, server):
    try:
        assert kw.default().server is None
        assert kw.default() is kw.default()
        assert kw.default().info().instance == json.loads(command("status --json")[1])["instance"]
    finally:
        kw.default().close()
        kw.set_default(None)
