import dataclasses
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import expit

from hk_ode_pointflow import model
from hk_ode_pointflow.cli import main
from hk_ode_pointflow.config import Config
from hk_ode_pointflow.data.normalisation import Normalisation
from hk_ode_pointflow.errors import UserError
from hk_ode_pointflow.inference import Accuracy, Encoded, Inference
from hk_ode_pointflow.storage import authors, runs
from hk_ode_pointflow.storage.torch_file import read_state_dict

FILES = Path(__file__).parent / "torch_files"
CODE = 2


def state_dict(layer="concatsquash", blocks=1, heads=("_m", "_v"), latent=True, norm=True, T=True):
    """Random tensors under the authors' names."""
    rng, tensors = np.random.RandomState(0), {}

    def add(prefix, **shapes):
        for name, shape in shapes.items():
            low = 0.5 if name in ("running_var", "sqrt_end_time") else -0.7
            tensors[f"{prefix}.{name}"] = np.asarray(rng.uniform(low, 0.9, shape), np.float32)

    def add_norm(prefix, n):
        add(prefix, weight=n, bias=n, running_mean=n, running_var=n)

    for i, (a, b) in enumerate([(3, 4), (4, 5)], 1):
        add(f"encoder.conv{i}", weight=(b, a, 1), bias=b)
        add_norm(f"encoder.bn{i}", b)
    for head in heads:
        add(f"encoder.fc1{head}", weight=(4, 5), bias=4)
        add_norm(f"encoder.fc_bn1{head}", 4)
        add(f"encoder.fc2{head}", weight=(CODE, 4), bias=CODE)
    for flow, d, u in [("point", 3, 1 + CODE), ("latent", CODE, 1)][: 1 + latent]:
        for k in range(2 * blocks + 1 if norm else blocks):
            link = f"{flow}_cnf.chain.{k}"
            if norm and k % 2 == 0:
                add_norm(link, d)
                continue
            if T:
                add(link, sqrt_end_time=())
            for i, (a, b) in enumerate([(d, 4), (4, d)]):
                at = f"{link}.odefunc.diffeq.layers.{i}"
                add(f"{at}._layer", weight=(b, a + u * (layer == "concat")), bias=b)
                if layer in ("concatsquash", "concatscale"):
                    add(f"{at}._hyper_gate", weight=(b, u), bias=b)
                    add(f"{at}._hyper_bias", weight=(b, u))
                elif layer in ("squash", "scale"):
                    add(f"{at}._hyper", weight=(b, u), bias=b)
    return tensors


def linear(tensors, name, x):
    weight = tensors[f"{name}.weight"]
    return x @ weight.reshape(weight.shape[:2]).T + tensors.get(f"{name}.bias", 0)


def numpy_code(tensors, cloud):
    def norm(name, x):
        mean, var = tensors[f"{name}.running_mean"], tensors[f"{name}.running_var"]
        return (x - mean) / np.sqrt(var + 1e-5) * tensors[f"{name}.weight"] + tensors[
            f"{name}.bias"
        ]

    head = "" if "encoder.fc1.weight" in tensors else "_m"
    x = norm("encoder.bn1", linear(tensors, "encoder.conv1", cloud)).clip(0)
    x = norm("encoder.bn2", linear(tensors, "encoder.conv2", x)).max(axis=0)
    x = norm(f"encoder.fc_bn1{head}", linear(tensors, f"encoder.fc1{head}", x)).clip(0)
    return linear(tensors, f"encoder.fc2{head}", x)


def numpy_decode(tensors, layer, end_time, code, x):
    def field(t, x, link):
        u = np.r_[t, code]
        for i in range(2):
            at = f"{link}.odefunc.diffeq.layers.{i}"
            x = np.tanh(x) if i else x
            x = linear(tensors, f"{at}._layer", np.r_[x, u] if layer == "concat" else x)
            for gate in (f"{at}._hyper", f"{at}._hyper_gate"):
                if f"{gate}.weight" in tensors:
                    x = x * (expit if "squash" in layer else np.array)(linear(tensors, gate, u))
            if f"{at}._hyper_bias.weight" in tensors:
                x = x + linear(tensors, f"{at}._hyper_bias", u)
        return x

    links = {".".join(name.split(".")[:3]) for name in tensors if name.startswith("point")}
    for link in sorted(links, reverse=True):
        if f"{link}.running_var" in tensors:
            x = (x - tensors[f"{link}.bias"]) * np.exp(-tensors[f"{link}.weight"])
            x = x * np.sqrt(tensors[f"{link}.running_var"] + 1e-4) + tensors[f"{link}.running_mean"]
        else:
            T = tensors.get(f"{link}.sqrt_end_time", end_time**0.5) ** 2
            x = solve_ivp(field, (T, 0), x, args=(link,), rtol=1e-10, atol=1e-10).y[:, -1]
    return x


@pytest.mark.parametrize(
    "form",
    [
        dict(layer="concatsquash", blocks=2),
        dict(layer="concatscale", heads=("",), latent=False),
        dict(layer="squash", T=False),
        dict(layer="scale", norm=False, blocks=2, latent=False),
        dict(layer="concat"),
        dict(layer="ignore", latent=False),
    ],
    ids=lambda form: form["layer"],
)
def test_every_form_computes_what_numpy_does(form):
    tensors, layer = state_dict(**form), form["layer"]
    config, params, state = authors.convert(
        tensors, layer if "scale" in layer else None, "tanh", 0.8
    )
    assert (config.layer, config.latent_flow) == (layer, form.get("latent", True))
    net = Inference(runs.Trained(Config(model=config), params, state, Normalisation()))
    cloud = np.random.default_rng(0).normal(size=(5, 3))
    code = numpy_code(tensors, cloud)
    np.testing.assert_allclose(net.encode([cloud]).codes[0], code, atol=1e-5)
    expected = [numpy_decode(tensors, layer, 0.8, code, point) for point in cloud]
    np.testing.assert_allclose(net.decode(Encoded(code[None]), [cloud])[0], expected, atol=1e-3)


def write_torch_files(folder):
    """Made the files in torch_files/."""
    torch = pytest.importorskip("torch")
    tensors = {name: torch.from_numpy(value) for name, value in state_dict().items()}
    first = "encoder.fc1_m.weight"
    tensors[first] = torch.nn.Parameter(torch.cat([tensors[first].T] * 2)[5:].T)  # A strided view.
    torch.save(tensors, folder / "old_format.pt", _use_new_zipfile_serialization=False)
    wrapped = torch.nn.Module().state_dict()
    wrapped.update({name.replace(".", ".module.", 1): value for name, value in tensors.items()})
    wrapped["encoder.module.bn1.num_batches_tracked"] = torch.tensor(7)
    optimizer = torch.optim.Adam([tensors[first]]).state_dict()
    torch.save({"epoch": 3, "model": wrapped, "optimizer": optimizer}, folder / "zip_format.pt")


@pytest.mark.parametrize("name", ["old_format.pt", "zip_format.pt"])
@pytest.mark.parametrize("fresh", [False, True], ids=["stored", "from the installed PyTorch"])
@pytest.mark.unoptimized
def test_import_reads_both_file_forms(name, fresh, tmp_path):
    if fresh:
        write_torch_files(tmp_path)
    file, run = (tmp_path if fresh else FILES) / name, tmp_path / "run"
    assert main(f"import {file} --out {run} --mean 1 -2 3 --std 0.5 --activation elu".split()) == 0
    config, params, state = authors.convert(state_dict(), activation="elu")
    trained = runs.load(run)
    assert trained.config.model == config
    assert trained.normalisation == Normalisation((1, -2, 3), (0.5, 0.5, 0.5))
    jax.tree.map(np.testing.assert_array_equal, (trained.params, trained.state), (params, state))


def test_pickled_code_is_refused_and_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "a.pt").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(UserError, match="only tensors are loaded"):
        read_state_dict(tmp_path / "a.pt")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("name", ["old_format.pt", "zip_format.pt"])
def test_a_cut_file_is_refused(name, tmp_path):
    whole = (FILES / name).read_bytes()
    for size in [*range(0, len(whole), 997), len(whole) - 4]:
        (tmp_path / "cut.pt").write_bytes(whole[:size])
        with pytest.raises(UserError, match="cannot be read"):
            read_state_dict(tmp_path / "cut.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"encoder.bn2.running_var": None}, "lacks encoder.bn2.running_var"),
        ({"encoder.conv1.weight": None}, "not a checkpoint of PointFlow"),
        ({"encoder.fc1_v.weight": np.ones((5, 4))}, r"fc1_v.weight has shape \(5, 4\)"),
        ({"encoder.conv1.bias": np.full(4, np.nan)}, "conv1.bias holds NaN"),
        ({"point_cnf.chain.1.odefunc.diffeq.activation_fns.0.beta": np.ones(())}, "no place for 1"),
    ],
)
@pytest.mark.unoptimized
def test_a_checkpoint_that_does_not_fit_is_refused(change, message):
    tensors = {name: value for name, value in (state_dict() | change).items() if value is not None}
    with pytest.raises(UserError, match=message):
        authors.convert(tensors)


def test_a_layer_type_that_the_file_rules_out_is_refused():
    with pytest.raises(UserError, match="concatsquash or concatscale"):
        authors.convert(state_dict(), layer="squash")


@pytest.fixture(scope="module")
def reference(outside_data, tmp_path_factory):
    run, folder = tmp_path_factory.mktemp("reference") / "run", outside_data / "reference"
    assert main(["import", str(folder / "model.pt"), "--out", str(run)]) == 0
    return runs.load(run), dict(np.load(folder / "model.npz"))


@pytest.mark.parametrize(("float64", "limit"), [(False, 1e-3), (True, 1e-6)])
def test_inference_agrees_with_the_authors(reference, float64, limit):
    trained, known = reference
    net, points = Inference(trained, Accuracy(float64=float64)), list(known["points"])
    sampled_code = net.codes_from(known["noise_code"])
    assert sampled_code.dtype == (np.float64 if float64 else np.float32)
    ours = {
        "code_mean": net.encode(points).codes,
        "log_p_points": net.log_prob(points, net.encode(points)),
        "sampled_code": sampled_code,
        "sampled_points": net.decode(Encoded(sampled_code), list(known["noise_points"])),
    }
    for key, value in ours.items():
        np.testing.assert_allclose(value, known[key], rtol=0, atol=limit, err_msg=key)


def forward(trained, params, points, tolerance):
    def use(net):
        mean, logvar = net.encode(points)
        latent = net.latent_flow(mean, divergence="exact")
        flowed = net.point_flow(points, mean, divergence="exact")
        outputs = dict(code_logvar=logvar, latent_base=latent.x, log_p_code=latent.log_prob)
        return latent.log_prob.sum() + flowed.log_prob.sum(), outputs | {"points_base": flowed.x}

    config = dataclasses.replace(trained.config.model, tolerance=tolerance)
    params, state = jax.tree.map(lambda x: x.astype(points.dtype), (params, trained.state))
    return model.apply(config, params, state, use)


def test_the_model_agrees_with_the_authors_in_float32(reference):
    trained, known = reference
    points = known["points"].astype(np.float32)
    _, outputs = jax.jit(lambda params: forward(trained, params, points, 1e-5))(trained.params)
    for key, value in outputs.items():
        np.testing.assert_allclose(value, known[key], rtol=0, atol=1e-3, err_msg=key)


@pytest.mark.unoptimized
def test_the_model_and_its_gradients_agree_with_the_authors_in_float64(
    reference, outside_data, x64
):
    trained, known = reference
    gradient = jax.grad(lambda p: forward(trained, p, known["points"], 1e-9), has_aux=True)
    grads, outputs = jax.jit(gradient)(jax.tree.map(np.float64, trained.params))
    for key, value in outputs.items():
        np.testing.assert_allclose(value, known[key], rtol=0, atol=1e-6, err_msg=key)

    tensors = read_state_dict(outside_data / "reference" / "model.pt")
    tensors = {name.replace(".module", ""): value for name, value in tensors.items()}
    theirs = {key.removeprefix("grad/"): known[key] for key in known if key.startswith("grad/")}
    # Tensors without a published gradient become zero, and are passed over.
    _, expected, _ = authors.convert({name: 0 * value for name, value in tensors.items()} | theirs)
    pairs = zip(jax.tree.leaves(grads), jax.tree.leaves(expected), strict=True)
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs if b.any()]
    assert len(errors) == len(theirs)
    assert np.max(errors) < 1e-4
