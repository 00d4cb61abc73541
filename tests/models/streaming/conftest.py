from tests.models.vocoder.conftest import _no_gradients, runs  # noqa: F401
