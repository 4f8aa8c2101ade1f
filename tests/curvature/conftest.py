import pytest

from jaxopt_bp.curvature import hardware, plan
from jaxopt_bp.curvature.structure import gram, layout


@pytest.fixture(scope="module")
def small_is_structured():
    """Lets networks small enough for a quick test take the paths meant for large ones."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_SMALL_WORK", 0)
        patch.setattr(plan, "_STRUCTURED_WORK", 0)
        patch.setattr(plan, "_DENSE_PARAMETERS", 0)
        small = hardware.PROFILES["cpu"]._replace(kernel_rows=7)
        patch.setitem(hardware.PROFILES, "cpu", small)
        patch.setattr(gram, "_LARGE_LAYER", 20)
        patch.setattr(gram, "_PANEL_WIDTH", 16)
        yield
