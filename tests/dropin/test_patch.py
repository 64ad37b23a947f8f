"""patch_scipy. A NaN shows whose FFT convolution ran: SciPy's spreads it everywhere."""

import functools
import inspect
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import run_python

import fastconv as fc
from fastconv._patch.profile import Profile
from fastconv._patch.redirect import Redirection
from fastconv._patch.switch import Settings, switch_on

ndimage, signal = map(pytest.importorskip, ("scipy.ndimage", "scipy.signal"))
EARLY = signal.fftconvolve
SPOILT = np.array([np.nan, 1, 2, 3, 4])


def runs_on_fastconv(function=EARLY, x=SPOILT):
    return np.isnan(function(x, [1.0, 1.0])).sum() == 2


@pytest.fixture(autouse=True)
def unpatched_afterwards():
    yield
    fc.unpatch_scipy()


def test_it_reaches_every_holder_and_is_undone():
    holders = [EARLY, functools.partial(EARLY, mode="full"), lambda *args, f=EARLY: f(*args)]
    before = EARLY.__code__, dict(vars(EARLY)), list(sys.meta_path)
    fc.patch_scipy()
    fc.patch_scipy()
    assert all(map(runs_on_fastconv, holders))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(runs_on_fastconv).result()
    fc.unpatch_scipy()
    assert not any(map(runs_on_fastconv, holders))
    assert (EARLY.__code__, vars(EARLY), sys.meta_path) == before


def test_a_with_statement_restores_the_earlier_state():
    with pytest.raises(ZeroDivisionError), fc.patch_scipy():
        with fc.patch_scipy(exact=False):
            assert runs_on_fastconv()
        assert runs_on_fastconv()
        raise ZeroDivisionError
    assert not runs_on_fastconv()
    with pytest.raises(TypeError, match="exact"):
        fc.patch_scipy("no")


def test_blocks_that_overlap_as_those_of_threads_do():
    first, second = fc.patch_scipy(exact=False), fc.patch_scipy(exact=False)
    first.__exit__(None, None, None)
    assert runs_on_fastconv()
    second.__exit__(None, None, None)
    assert not runs_on_fastconv()


def test_exact_false_reaches_the_linear_filters():
    x = np.random.default_rng(0).random((90, 110), dtype=np.float32)
    exact, inexact = ndimage.gaussian_filter(x, 3), fc.ndimage.gaussian_filter(x, 3, exact=False)
    assert not np.array_equal(exact, inexact)
    for setting, expected in (True, exact), (False, inexact):
        with fc.patch_scipy(setting):
            np.testing.assert_array_equal(ndimage.gaussian_filter(x, 3), expected)


def test_a_drop_in_hands_back_while_patched():
    with switch_on(Settings(True, profile := Profile())):
        assert signal.lfilter([1], [1, -1], [1.0, 2]).tolist() == [1, 3]
        assert fc.signal.lfilter([1], [1, -1], [1.0, 2]).tolist() == [1, 3]
    assert profile.calls == {("scipy.signal.lfilter", "SciPy"): 1}


def test_a_patched_function_still_describes_and_pickles_itself():
    described = inspect.signature(EARLY), inspect.getsource(EARLY), EARLY.__doc__
    with fc.patch_scipy():
        assert (inspect.signature(EARLY), inspect.getsource(EARLY), EARLY.__doc__) == described
        assert pickle.loads(pickle.dumps(EARLY)) is EARLY


def test_a_closure_can_be_redirected():
    step = 1

    def add(x, times=2, *, sign=1):
        return sign * (x + times * step)

    redirection = Redirection(add, lambda original: lambda args, kwargs: [original(*args, **kwargs)])
    assert (add(1), add(1, sign=-1)) == ([3], [-3])
    redirection.undo()
    assert add(1) == 3


class Foreign:
    def __array__(self, dtype=None, copy=None):
        return SPOILT


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("x", [Foreign(), np.ma.masked_equal(SPOILT, 2), SPOILT.astype(np.longdouble)])
def test_other_arrays_go_to_scipy(x):
    with fc.patch_scipy():
        assert not runs_on_fastconv(x=x)
        assert np.isnan(EARLY(in1=x, in2=[1.0, 1.0])).all()


def test_modules_imported_later_are_patched_and_none_is_imported_early():
    pytest.importorskip("skimage")
    code = """
        import sys
        fc.patch_scipy()
        assert "scipy.ndimage" not in sys.modules
        from scipy import ndimage
        from skimage.measure import block_reduce
        assert ndimage.correlate([1e20], [1e-20]) == 1 and "scipy.signal" not in sys.modules
        assert block_reduce(np.ones(3), 2, edge="drop") == 2
        fc.unpatch_scipy()
        assert ndimage.correlate([1e20], [1e-20]) == 0
    """
    run_python(code)


def test_a_profile_tells_where_each_call_ran():
    with switch_on(Settings(True, profile := Profile())):
        signal.wiener(np.arange(9.0) ** 2)  # correlates twice
        runs_on_fastconv(x=Foreign())
        fc.signal.convolve([1], [1])
    assert profile.calls == {
        ("scipy.signal.wiener", "SciPy"): 1,
        ("scipy.signal.correlate", "fastconv"): 2,
        ("scipy.signal.fftconvolve", "SciPy"): 1,
    }
