"""The KServe v2 adapter, through the stock tritonclient."""

import json
from types import SimpleNamespace

import grpc
import ml_dtypes
import numpy as np
import pytest

import kernelwire as kw
from problems import nufft, triangle_attention
from problems.common import relative_error
from support import TABLE, eventually, metric, occupy, refusal

triton = pytest.importorskip("tritonclient.grpc")
utils = pytest.importorskip("tritonclient.utils")

INDICES = np.array([[0, 3], [1, 1]], np.int32)
GATHER = {"table": TABLE, "indices": INDICES}
POINTS = nufft.uniform_points((50, 2), np.float64)
VECTOR = {"multiplicity": 1, "l": 1, "odd": True}


def client_of(gpu):
    return triton.InferenceServerClient(gpu.server.address)


@pytest.fixture
def client(gpu):
    with client_of(gpu) as opened:
        yield opened


def inputs(arrays):
    tensors = []
    for name, array in arrays.items():
        if np.iscomplexobj(array):
            array = np.stack([array.real, array.imag], axis=-1)
        tensor = triton.InferInput(name, array.shape, utils.np_to_triton_dtype(array.dtype))
        tensors.append(tensor.set_data_from_numpy(array))
    return tensors


def infer(client, model, arrays, **parameters):
    return client.infer(model, inputs(arrays), parameters=parameters)


def failure(call, *arguments, **options):
    with pytest.raises(utils.InferenceServerException) as raised:
        call(*arguments, **options)
    return raised.value.status().removeprefix("StatusCode."), raised.value.message()


def test_the_models_are_the_servers_operations(client, gpu):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.get_server_metadata().version == kw.__version__
    names = [model.name for model in client.get_model_repository_index().models]
    assert names == list(gpu.info().operations)
    for name in names:
        assert client.is_model_ready(name, "1")
        assert client.get_model_metadata(name).name == client.get_model_config(name).config.name
    assert not client.is_model_ready("inputs")
    assert failure(client.get_model_metadata, "resnet")[0] == "NOT_FOUND"
    assert failure(client.get_model_config, "nufft1", "2")[0] == "NOT_FOUND"


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        ("gather_reduce", {}),
        ("attention", {}),
        ("triangle_attention", {}),
        ("nufft1", {"n_modes": 2}),
        ("nufft2", {}),
        ("matmul", {}),
    ],
)
def test_inputs_made_from_the_metadata_give_the_outputs_that_it_describes(
    client, model, parameters
):
    metadata = client.get_model_metadata(model)
    arrays = {
        each.name: np.zeros(np.abs(each.shape), utils.triton_to_np_dtype(each.datatype))
        for each in metadata.inputs
    }
    outputs = infer(client, model, arrays, **parameters).get_response().outputs
    assert [(each.name, each.datatype, len(each.shape)) for each in outputs] == [
        (each.name, each.datatype, len(each.shape)) for each in metadata.outputs
    ]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_inputs_go_by_name_and_one_in_the_middle_can_be_left_out(client, dtype):
    arrays = {
        "offsets": np.array([0, 1, 4]),
        "indices": INDICES.ravel(),
        "table": TABLE.astype(dtype),
    }
    result = infer(client, "gather_reduce", arrays, reduce="MAX")
    assert result.as_numpy("output").dtype == dtype
    assert result.as_numpy("output").tolist() == TABLE[[0, 3]].tolist()
    timing = result.get_response().parameters
    assert timing["total_seconds"].double_param > timing["compute_seconds"].double_param > 0


def test_complex_numbers_are_a_last_axis_of_two(client):
    strengths = nufft.random_values((50,), np.float64)
    arrays = {"points": POINTS, "strengths": strengths}
    result = infer(client, "nufft1", arrays, n_modes="[6, 5]", eps=1e-11, isign=-1)
    modes = result.as_numpy("output").view(np.complex128)[..., 0]
    assert relative_error(modes, nufft.direct_type1(POINTS, strengths, (6, 5), -1)) < 3e-11

    result = infer(client, "nufft2", {"points": POINTS, "modes": modes}, eps="1e-30")
    values = result.as_numpy("output").view(np.complex128)[..., 0]
    assert relative_error(values, nufft.direct_type2(POINTS, modes)) < 1e-12
    assert "eps" in result.get_response().parameters["warnings"].string_param


def test_lists_and_messages_come_as_json(client):
    x, y = np.random.default_rng(0).normal(size=(2, 7, 3))
    result = infer(
        client,
        "tensor_product",
        {"x": x, "y": y},
        irreps_in1=json.dumps([VECTOR]),
        irreps_in2=json.dumps(VECTOR),
        irreps_out='{"multiplicity"=1, "l"=1}',
        instructions=json.dumps([{"mode": "CONNECTION_MODE_UVU"}]),
    )
    np.testing.assert_allclose(result.as_numpy("output"), np.cross(x, y) / 2**0.5, atol=1e-12)


def test_a_request_chooses_among_the_outputs(client):
    given = triangle_attention.random_inputs(triangle_attention.Shape(1, 2, 2, 5, 6, 8), np.float32)
    arrays = {name: array for name, array in given._asdict().items() if array is not None}
    _, lse, _ = triangle_attention.triangle_attention(given)
    wanted = [triton.InferRequestedOutput("lse")]
    result = client.infer(
        "triangle_attention", inputs(arrays), outputs=wanted, parameters={"return_stats": True}
    )
    assert [output.name for output in result.get_response().outputs] == ["lse"]
    np.testing.assert_allclose(result.as_numpy("lse"), lse, atol=1e-4)
    assert '"lse"' in failure(client.infer, "triangle_attention", inputs(arrays), outputs=wanted)[1]


def test_an_operation_with_no_signature_goes_by_position(client):
    assert infer(client, "sleep", {}, seconds=0.01).as_numpy("output") >= 0.01
    # One path: the product of element 0 of each input, times 2.
    operation = {"buffers": [0, 1, 2], "segments": [0, 0, 0], "coefficients": [2]}
    arrays = {"left": np.full((4, 1, 1), 3.0), "right": np.full((4, 1, 1), 5.0)}
    result = client.infer(
        "segmented_polynomial",
        inputs(arrays),
        outputs=[triton.InferRequestedOutput("product")],
        parameters={
            "polynomial": json.dumps(
                {"input_count": 2, "output_count": 1, "operations": [operation]}
            ),
            "outputs": json.dumps([{"dtype": "DTYPE_FLOAT64", "shape": [4, 1, 1]}]),
        },
    )
    assert result.as_numpy("product").ravel().tolist() == [30] * 4


def test_any_input_can_be_complex_and_an_empty_name_leaves_one_out(client):
    x = np.array([1 + 2j, 3 - 1j], np.complex64)
    result = infer(
        client, "elementwise", {"x": x, "y": x}, function="multiply", complex_inputs="x, y"
    )
    assert result.as_numpy("output").tolist() == [[-3, 4], [8, -6]]
    result = infer(
        client,
        "elementwise",
        {"": TABLE[:0], "x": TABLE},
        function="subtract",
        scalars='{"real": 1}',
    )
    assert result.as_numpy("output").tolist() == (1 - TABLE).tolist()


def test_every_operation_runs_or_refuses_a_request_with_no_options(client, gpu):
    for model in gpu.info().operations:
        for arrays in ({}, {"x": TABLE}):
            status = "OK"
            try:
                infer(client, model, arrays)
            except utils.InferenceServerException as error:
                status = error.status().removeprefix("StatusCode.")
            assert status in ("OK", "INVALID_ARGUMENT"), model


@pytest.mark.parametrize(
    ("model", "arrays", "parameters", "message"),
    [
        ("gather_reduce", GATHER | {"rows": TABLE}, {}, "not among [table, indices, weights"),
        ("gather_reduce", {"table": TABLE}, {}, "indices"),
        ("gather_reduce", GATHER | {"indices": INDICES + 1}, {}, "indices[0, 1] is 4"),
        ("gather_reduce", GATHER | {"table": np.array([b"a"], object)}, {}, '"BYTES"'),
        ("gather_reduce", GATHER, {"reduction": "sum"}, "options are [reduce, skip_zero"),
        ("gather_reduce", GATHER, {"reduce": "min"}, "one of sum, mean, max"),
        ("gather_reduce", GATHER, {"skip_zero_weights": "maybe"}, "must be one bool"),
        ("gather_reduce", GATHER, {"complex_inputs": "tabel"}, '"tabel", which is no input'),
        ("gather_reduce", GATHER, {"complex_inputs": "table"}, "a last axis of 2"),
        ("nufft1", {"points": POINTS, "strengths": np.ones(50)}, {}, "a last axis of 2"),
        ("nufft1", {}, {"n_modes": "[1,\n"}, r'it is "[1,\n", but must be a JSON list of int64'),
        ("nufft1", {}, {"n_modes": 1.5}, "a JSON list of int64"),
        ("nufft1", {}, {"n_modes": "[" * 100_000}, "a JSON list of int64"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_wrong_request_is_refused_by_name(client, model, arrays, parameters, message):
    status, text = failure(infer, client, model, arrays, **parameters)
    assert status == "INVALID_ARGUMENT"
    assert message in text


def test_elements_may_come_as_lists_of_numbers(gpu):
    request = triton.service_pb2.ModelInferRequest(model_name="gather_reduce")
    table = request.inputs.add(name="table", datatype="FP64", shape=[2, 1])
    table.contents.fp64_contents.extend([0.1, 0.25])
    indices = request.inputs.add(name="indices", datatype="INT32", shape=[1, 2])
    indices.contents.int_contents.extend([0, 1])
    with grpc.insecure_channel(gpu.server.address) as channel:
        call = triton.service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        assert np.frombuffer(call(request).raw_output_contents[0]).tolist() == [0.35]
        indices.datatype, indices.contents.int_contents[1] = "INT8", 128
        assert "element 1 is 128" in refusal(call, request)[1]
        request.raw_input_contents.append(b"")
        assert "2 inputs, but 1 raw_input_contents" in refusal(call, request)[1]


def test_shared_memory_is_refused_and_not_ignored(client):
    output = triton.InferRequestedOutput("output")
    output.set_shared_memory("region", 24)
    status, _ = failure(client.infer, "gather_reduce", inputs(GATHER), outputs=[output])
    assert status == "UNIMPLEMENTED"


def test_tokens_tenants_quotas_and_metrics_are_those_of_run(tmp_path):
    token = "a-token-that-is-long-enough-to-keep"
    (tmp_path / "tokens").write_text(f"physics {token}\n")
    flags = f"--token_file={tmp_path / 'tokens'}", "--tenant_memory_mib=1", "--log_format=json"
    with (
        kw.LocalServer(*flags, "--metrics_listen=127.0.0.1:0", device="cpu") as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        for call, *arguments in [
            (client.is_server_live,),
            (client.is_server_ready,),
            (client.get_server_metadata,),
            (client.get_model_repository_index,),
            (client.is_model_ready, "noop"),
            (client.get_model_metadata, "noop"),
            (client.get_model_config, "noop"),
            (client.infer, "noop", []),
        ]:
            assert failure(call, *arguments)[0] == "UNAUTHENTICATED"
        known = {"headers": {"authorization": f"Bearer {token}"}, "request_id": "mine"}
        assert client.infer("gather_reduce", inputs(GATHER), **known).get_response().id == "mine"
        large = inputs(GATHER | {"table": np.zeros((1 << 19, 1), np.float32)})
        assert failure(client.infer, "gather_reduce", large, **known)[0] == "RESOURCE_EXHAUSTED"
        failure(client.infer, "gather_reduce", [], parameters={"reduce": "min"}, **known)

        line = json.loads(server.log.read_text().splitlines()[-1])
        assert (line["tenant"], line["request_id"]) == ("physics", "mine")
        scraped = SimpleNamespace(server=server)
        for status in ("OK", "RESOURCE_EXHAUSTED", "INVALID_ARGUMENT"):
            assert metric(scraped, "jobs_total", operation="gather_reduce", status=status) == 1


def test_a_waiting_request_can_time_out_be_cancelled_or_go_first(start):
    gpu = start("--streams=1", "--drain_seconds=30")
    with client_of(gpu) as client:
        busy = occupy(gpu, 5)
        assert failure(client.infer, "noop", [], timeout=1000)[0] == "DEADLINE_EXCEEDED"
        times = {}

        def mark(name, **options):
            def record(result, error):
                times[name] = error or result.as_numpy("output")

            return client.async_infer("mark", [], record, **options)

        _, cancelled, _ = mark("second"), mark("never"), mark("first", priority=1)
        eventually(lambda: gpu.info().queued_jobs == 3)
        cancelled.cancel()
        eventually(lambda: metric(gpu, "jobs_total", operation="mark", status="CANCELLED") == 1)
        gpu.server.process.terminate()
        eventually(lambda: not client.is_server_ready())
        assert client.is_server_live()
        busy.result()
        eventually(lambda: len(times) == 3)
        assert times["first"] < times["second"]


def test_matmul_takes_a_plain_alpha_and_gives_an_epilogs_second_result(client):
    factors = {"a": np.float32([[1, -2]]), "b": np.eye(2, dtype=np.float32)}
    forward = infer(client, "matmul", factors, epilog="relu_aux", alpha=2.5)
    assert forward.as_numpy("output").tolist() == [[2.5, 0]]
    assert forward.as_numpy("second").tolist() == [[True, False]]
    back = infer(
        client, "matmul", factors | {"aux": np.array([[False, True]])}, epilog="drelu", alpha=3
    )
    assert back.as_numpy("output").tolist() == [[0, -6]]
    assert back.as_numpy("second") is None
