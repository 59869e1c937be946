import pytest
from broadcast.routes import ROUTES


@pytest.fixture(params=ROUTES)
def route(request):
    return request.param
