"""Settings and fixtures for all tests. The kernels' tests run where most packages are missing, so imports are late."""

import gc
import os
import tempfile
from pathlib import Path

import hypothesis
import jax
import jaxtyping
import pytest
import stand_in
import tiny
from jax.experimental.compilation_cache import compilation_cache

# In tests, every annotation in these modules is checked at each call, shapes included. Leave out a module that refuses
# users' bad shapes itself, or that has a pytree dataclass: JAX builds those with leaves that are not arrays.
SHAPE_CHECKED = (
    "harness_kernels.attend.reference",
    "harness_kernels.encode.reference",
    "harness_kernels.kv.reference",
    "harness_kernels.product.reference",
    "harness_kernels.product.residuals",
    "harness.models.sublayers.attention",
    "harness.models.sublayers.feed_forward",
    "harness.compress.operators.feedback",
    "harness.compress.operators.grid",
    "harness.compress.operators.residuals",
    "harness.compress.operators.sparsity",
    "harness.compress.operators.statistics",
    "harness.compress.operators.table",
    "harness.compress.operators.trellis",
    "harness.compress.operators.wavefront",
    "harness.evaluate.likelihood",
    "harness.evaluate.quality",
    "harness.evaluate.trees",
)
jaxtyping.install_import_hook(SHAPE_CHECKED, "beartype.beartype")

from harness.plan import local  # noqa: E402  # The hook must come before any import of those modules.
from harness.workspace import programs  # noqa: E402

KERNEL_TESTS = Path(__file__).parent / "kernels"
# The files of the slow tier. Workers take whole files in this order, so with the longest first they end together.
# The first two share no programs: otherwise both workers would compile the same ones, before either is in the cache.
SLOW = [
    *("test_run", "test_matmul", "test_triton_compile", "test_faults", "test_large", "test_cluster", "test_triton"),
    *("test_sweep", "test_lm_eval", "test_cases", "test_full_size", "test_replicate", "test_search", "test_check"),
    *("test_run_folder", "test_samples", "test_experts", "test_llm_proposer", "test_task_suite", "test_formats"),
    *("test_devices", "test_large_keys", "test_accuracy", "test_compare", "test_still_works", "test_targets"),
    *("test_design", "test_study", "test_bench", "test_claims", "test_q_enhance", "test_mosaic"),
    *("test_mosaic_compile", "test_try", "test_methods_in_runs", "test_campaign", "test_exl3_runs"),
]
SPEC = """
from harness import spec

def get_config():
    c = spec.defaults()
    c.model.source = {source!r}
    c.budget.bits_per_weight = 4.3
    c.data.calibration = "calibration.txt"
    c.data.evaluation = "evaluation.txt"
    c.data.calibration_windows = 8
    c.data.search_windows = 4
    c.evaluation.window = 64
    c.evaluation.windows = 4
    c.evaluation.passages = 0
    c.evaluation.answers = 0
    c.evaluation.baselines = ()
    c.search.evaluations = 0
    c.search.swaps = 0
    c.llm.model = "none"
    return c
"""


def pytest_configure(config):
    """On tiny models nearly all the time goes into compiling. Workers and child processes inherit these settings."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
    startup = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # Not the user's own.
    config.add_cleanup(startup.cleanup)
    os.environ["HARNESS_STARTUP_CACHE"] = startup.name
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Only a profiler reads them.
    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
    flags = ["--xla_backend_optimization_level=0"]
    if jax.__version__ < "0.11":
        flags.append("--xla_cpu_use_fusion_emitters=false")
    if local.gpu() is None:
        os.environ.setdefault("XLA_FLAGS", " ".join(flags))
    if local.threads() == 1:  # XLA has a thread for each device at least, and its sums depend on their number.
        os.environ["PJRT_NPROC"] = "2"
    local.start_jax(shared=True)  # Workers and child processes use one card together.
    # Traced programs pile up by the million, and each full collection reads them all.
    gc.set_threshold(100_000, 50, 100)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem in SLOW:
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: SLOW.index(item.path.stem) if item.path.stem in SLOW else len(SLOW))


def pytest_collection_finish(session):
    if any(KERNEL_TESTS not in item.path.parents for item in session.items):
        from harness.evaluate import speed

        speed.WARMING_TOKENS = speed.TIMED_TOKENS = 2  # Every run times its decoding, and no test judges the figure.


def pytest_runtest_logreport(report):
    if report.duration > 0.3:  # It may have compiled much.
        programs.make_room()


hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def blank_plots(request):
    """Plots are still made, but laying them out takes most of a second for each report. The page's tests do that."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.stem != "test_page" and KERNEL_TESTS not in request.path.parents:
            patch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
        yield


@pytest.fixture
def no_trusted_code(tmp_path, monkeypatch):
    """As on a machine where the user has never named a method's file."""
    from harness.sandbox import code

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, empty in {"_runnable": {}, "_named": set(), "_foreign": set()}.items():
        monkeypatch.setattr(code, name, empty)


@pytest.fixture
def kept_programs(tmp_path, monkeypatch):
    """Compiled programs go to an empty start-up cache, and not to JAX's own."""
    before = jax.config.jax_compilation_cache_dir
    monkeypatch.setenv("HARNESS_STARTUP_CACHE", str(tmp_path / "startup"))
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_compilation_cache_dir", before)
    compilation_cache.reset_cache()


@pytest.fixture
def shape_checked_modules():
    return SHAPE_CHECKED


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny random Llama whose widths no usual group size divides."""
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@pytest.fixture(scope="session")
def spec_path(tmp_path_factory, llama):
    """A spec that runs the tiny Llama in seconds."""
    folder = tmp_path_factory.mktemp("spec")
    (folder / "calibration.txt").write_text(tiny.text(1500, seed=1))
    (folder / "evaluation.txt").write_text(tiny.text(500, seed=2))
    (folder / "tiny.py").write_text(SPEC.format(source=str(llama)))
    return str(folder / "tiny.py")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", stand_in.KEY)
    with stand_in.serving() as running:
        yield running


@pytest.fixture
def workspace(tmp_path):
    from harness.workspace import store

    with store.open_workspace(tmp_path / "workspace") as opened:
        yield opened


@pytest.fixture(scope="session")
def make_job():
    from harness.compress.calibration.context import CalibrationContext
    from harness.storage.checkpoint import Checkpoint
    from harness.workspace import store

    def make(workspace, folder, calibration=None):
        return CalibrationContext(
            workspace=workspace,
            checkpoint=Checkpoint(folder),
            model=store.key("model", 1, folder),
            calibration=tiny.tokens(16, 64, seed=1) if calibration is None else calibration,
            search=tiny.tokens(16, 64, seed=2),
            seed=0,
        )

    return make
