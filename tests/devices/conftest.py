import pytest
import torch.utils.backend_registration


@pytest.fixture
def toy():
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot register a device type from Python")
    return "toy"


@pytest.fixture(params=["toy", pytest.param("cuda", marks=pytest.mark.gpu)])
def kind(request):
    return request.getfixturevalue("toy") if request.param == "toy" else "cuda"
